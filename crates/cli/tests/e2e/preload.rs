//! The preload and pinned memory beside other allocators and memory hooks, and under limits.

use crate::clients::assert_mentions;
use crate::conformance::{list_cases, program, run_case, start_case};
use crate::link::{Link, Pair, lone_site};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::Site;
use crate::stage;

const ANY_ALLOCATOR: &str = "pinning_malloc::a_region_outlives_its_block_in_any_allocator";
const MOVING_BLOCK: &str = "pinning_malloc::a_block_that_moves_keeps_its_bytes_in_any_allocator";
const UNMAPPING: &str = "pinning::a_region_outlives_its_mapping";

fn both(pair: &Pair, change: impl Fn(Site) -> Site) -> Pair {
    Pair { server: change(pair.server.clone()), client: change(pair.client.clone()) }
}

/// A command that runs the conformance suite with `library` loaded after softverbs' own preload.
fn suite_with(library: &str) -> String {
    let (script, library) = (stage::scratch().keep().join("run"), stage::folder().join(library));
    let line = format!("LD_PRELOAD=$LD_PRELOAD:{} exec {} \"$@\"", library.display(), program());
    std::fs::write(&script, line).unwrap();
    format!("sh {}", script.display())
}

/// Puts one of the system's libraries on the stage, and in front of softverbs' own preload.
fn with_library_in_front(pair: &Pair, name: &'static str) -> Pair {
    let path = pair.server.host.run(&format!("realpath \"$(cc -print-file-name={name})\""));
    let _ = std::os::unix::fs::symlink(path.trim(), stage::folder().join(name));
    both(pair, |site| Site { preload: Some(name), ..site })
}

fn beside_ucx_hooks(pair: &Pair) {
    let suite = suite_with(stage::compile("ucx-hooks.so", "programs/ucx_hooks.c", "-shared -fPIC"));
    let cases = list_cases();
    let cases = cases.lines().filter_map(|line| line.split(' ').next());
    crate::summary::excuse(
        "UCX 1.13 loses an argument of `mremap`, so no region is moved beside it",
    );
    for case in cases.filter(|case| case.starts_with("pinning") && !case.contains("follows")) {
        run_case(Link::Shm, pair, &suite, case);
    }
}

/// In front of our preload, where users put it, and behind it, as in a program that links to it.
fn with_jemalloc(pair: &Pair) {
    const NAME: &str = "libjemalloc.so.2";
    let in_front = with_library_in_front(pair, NAME);
    for case in [ANY_ALLOCATOR, UNMAPPING] {
        run_case(Link::Shm, &in_front, program(), case);
        run_case(Link::Shm, pair, &suite_with(NAME), case);
    }
}

/// Its runtime comes behind our preload with GCC, and in front of it with Clang or in Python.
fn with_address_sanitizer(pair: &Pair) {
    let suite = crate::one_host::sanitized_suite();
    for case in [ANY_ALLOCATOR, MOVING_BLOCK, UNMAPPING, "pinning::a_region_follows_its_pages"] {
        run_case(Link::Shm, pair, suite, case);
        run_case(Link::Shm, &with_library_in_front(pair, "libasan.so"), suite, case);
    }
}

/// It must report nothing, and its `realloc` tells of the old block before it has copied it.
fn with_thread_sanitizer(pair: &Pair) {
    let flags = "-O0 -fsanitize=thread -libverbs -lrdmacm";
    // Its runtime cannot cope with as much randomness in addresses as newer kernels have.
    let suite = format!("setarch -R {}", stage::compile("conformance-tsan", "conformance", flags));
    for case in [ANY_ALLOCATOR, MOVING_BLOCK] {
        run_case(Link::Shm, pair, &suite, case);
    }
}

fn with_large_thread_locals(pair: &Pair) {
    let library = stage::compile("thread-locals.so", "programs/thread_locals.c", "-shared -fPIC");
    run_case(Link::Shm, pair, &suite_with(library), UNMAPPING);
}

fn under_a_file_size_limit(link: Link, pair: &Pair) {
    for case in ["transfer::write_sizes", "snapshot::a_child_sees_allocated_memory_as_it_was"] {
        run_case(link, pair, &format!("prlimit --fsize=65536 {}", program()), case);
    }
}

fn files_end_at_their_size_limit(pair: &Pair) {
    let scratch = stage::scratch();
    let capturing = pair.with_options(&format!("--capture {}/packets", scratch.path().display()));
    let suite = format!("prlimit --fsize=65536 {}", program());
    let sides = start_case(&Link::Shm.features(), &capturing, &suite, "transfer::write_sizes");
    assert_mentions(&all_succeed(sides).concat(), &["File too large", "passed"]);

    let line =
        format!("prlimit --fsize=65536 softverbs env --dir {}/new", scratch.path().display());
    let mut unpacking = pair.server.start(&line);
    assert_eq!(unpacking.ends().code(), Some(1));
    assert_mentions(&unpacking.output(), &["ulimit -f"]);
}

fn with_all_memory_locked(link: Link, pair: &Pair) {
    let suite = suite_with(stage::compile("lock-all.so", "programs/lock_all.c", "-shared -fPIC"));
    let as_root = both(pair, |site| Site { user: 0, ..site });
    for case in ["transfer::every_alignment", "pinning::a_region_follows_its_pages"] {
        run_case(link, &as_root, &suite, case);
    }
}

fn locks_all_as_an_ordinary_user(pair: &Pair) {
    for case in ["before_opening", "after_connecting"] {
        let case = format!("locking::all_memory_is_locked_{case}");
        let features = [&Link::Shm.features()[..], &["prompted"]].concat();
        let pair = both(pair, |site| Site { memlock: 8 << 20, ..site });
        assert_eq!(all_succeed(start_case(&features, &pair, program(), &case)), ["passed\n"; 2]);
    }
}

fn forty_peers_fit_a_gigabyte() {
    let scale = stage::compile("scale", "scale", "-libverbs -lrdmacm");
    lone_site().start(&format!("prlimit --as=1024000000 {scale} processes 41")).succeeds();
}

fn is_invisible(options: &str) {
    let (program, scratch) =
        (stage::compile("no-rdma", "programs/no_rdma.c", ""), stage::scratch());
    let lock = format!("lock {}/fifo", scratch.path().display());
    for way in ["pending", "lent", &lock] {
        assert_eq!(
            lone_site().with_options(options).start(&format!("{program} {way}")).succeeds(),
            ""
        );
    }
}

pub fn add_tests(plan: &mut Plan) {
    let ucx = Need::Program("ucx_info");
    Link::Shm
        .add(plan, "preload::beside_ucx_hooks", beside_ucx_hooks)
        .needs(&[Need::Compiler, ucx]);
    Link::Shm.add(plan, "preload::with_jemalloc", with_jemalloc).needs(&[Need::Compiler]);
    Link::Shm
        .add(plan, "preload::with_address_sanitizer", with_address_sanitizer)
        .needs(&[Need::Compiler]);
    Link::Shm
        .add(plan, "preload::with_thread_sanitizer", with_thread_sanitizer)
        .needs(&[Need::Compiler]);
    Link::Shm
        .add(plan, "preload::with_large_thread_locals", with_large_thread_locals)
        .needs(&[Need::Compiler]);
    Link::Shm
        .add(plan, "preload::files_end_at_their_size_limit", files_end_at_their_size_limit)
        .needs(&[Need::Compiler]);
    for link in [Link::Shm, Link::Veth] {
        link.add(plan, "preload::locks_all_as_an_ordinary_user", locks_all_as_an_ordinary_user)
            .needs(&[Need::Compiler]);
    }
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        link.add(plan, "preload::under_a_file_size_limit", move |pair| {
            under_a_file_size_limit(link, pair)
        })
        .needs(&[Need::Compiler]);
        link.add(plan, "preload::with_all_memory_locked", move |pair| {
            with_all_memory_locked(link, pair)
        })
        .needs(&[Need::Compiler, Need::Root]);
    }
    plan.add("shm::preload::forty_peers_fit_a_gigabyte", forty_peers_fit_a_gigabyte)
        .needs(&[Need::Compiler])
        .alone();
    plan.add("preload::is_invisible", || is_invisible("")).needs(&[Need::Compiler]);
    plan.add("preload::is_invisible_under_sdp", || is_invisible("--sdp 7000"))
        .needs(&[Need::Compiler]);
}
