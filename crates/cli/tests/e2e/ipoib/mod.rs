//! `softverbs ipoib`, judged by the kernel's IP stack on hosts that share a bridge.

mod lan;
mod limits;
mod scripted;
mod starting;
mod traffic;

use crate::plan::{Need, Plan, Test};

fn add<'p>(plan: &'p mut Plan, name: &str, body: impl FnOnce() + Send + 'static) -> &'p mut Test {
    plan.add(format!("veth::ipoib::{name}"), body).needs(&[Need::Root, Need::Program("ping")])
}

pub fn add_tests(plan: &mut Plan) {
    traffic::add_tests(plan);
    limits::add_tests(plan);
    scripted::add_tests(plan);
    starting::add_tests(plan);
}
