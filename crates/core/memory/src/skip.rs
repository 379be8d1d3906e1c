//! Skipping a test that this machine cannot run.

pub fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}, and CI may skip nothing");
    eprintln!("SKIPPED: {reason}");
}
