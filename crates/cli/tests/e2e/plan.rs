//! The list of tests: what each needs, which may run together, and what is skipped.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::ExitCode;
use std::sync::RwLock;
use std::time::Instant;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use regex_lite::Regex;

use crate::{host, process, stage, summary};

/// Something that a machine may lack.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The right to make network namespaces and to change user.
    Root,
    /// Root, two processors, and the right to real-time priorities.
    RealTime,
    /// User namespaces, for an ordinary user.
    Namespaces,
    /// A program on the search path.
    Program(&'static str),
    /// A file in the folder that `scripts/test` has installed, and named in this variable.
    Installed { variable: &'static str, file: &'static str },
    /// Our C programs, built against the system's headers.
    Compiler,
    /// The guest with the kernel's own RDMA stack.
    Lab,
}

impl Need {
    fn lack(self) -> Option<String> {
        match self {
            Need::Root => (!host::privileged()).then(|| "root".into()),
            Need::RealTime => Need::Root.lack().or_else(|| {
                let mut trial = std::process::Command::new("chrt");
                trial.args(["--fifo", "99", "true"]);
                let possible = trial.output().is_ok_and(|trial| trial.status.success())
                    && std::thread::available_parallelism().is_ok_and(|count| count.get() > 1);
                (!possible).then(|| "two processors and real-time priorities".into())
            }),
            Need::Namespaces => (!host::has_user_namespaces()).then(|| "user namespaces".into()),
            Need::Program(name) => {
                let found =
                    std::env::split_paths(&stage::search_path()).any(|dir| dir.join(name).exists());
                (!found).then(|| format!("the program {name}"))
            }
            Need::Installed { variable, file } => {
                let folder = std::env::var_os(variable);
                let found = folder.is_some_and(|folder| Path::new(&folder).join(file).exists());
                (!found).then(|| format!("${variable}/{file}, which scripts/test installs"))
            }
            Need::Compiler => {
                (!stage::can_compile()).then(|| "cc, libibverbs-dev and librdmacm-dev".into())
            }
            Need::Lab => Need::Root.lack().or_else(|| {
                let possible = cfg!(target_arch = "x86_64")
                    && ["/dev/net/tun", "/etc/debian_version"]
                        .iter()
                        .all(|path| Path::new(path).exists());
                (!possible).then(|| "Debian on x86-64, with /dev/net/tun".into())
            }),
        }
    }
}

pub struct Test {
    name: String,
    needs: Vec<Need>,
    alone: bool,
    long: bool,
    body: Box<dyn FnOnce() + Send>,
}

impl Test {
    pub fn needs(&mut self, needs: &[Need]) -> &mut Self {
        self.needs.extend(needs);
        self
    }

    /// Keeps other tests from running meanwhile: programs that poll need a core each.
    pub fn alone(&mut self) -> &mut Self {
        self.alone = true;
        self
    }

    /// Leaves the test out of the default tier if `long` holds.
    pub fn long_if(&mut self, long: bool) -> &mut Self {
        self.long |= long;
        self
    }

    fn uses_lab(&self) -> bool {
        self.needs.contains(&Need::Lab)
    }

    fn run(self) -> Result<Completion, Failed> {
        static MACHINE: RwLock<()> = RwLock::new(());
        if let Some(lack) = self.needs.iter().find_map(|need| need.lack()) {
            summary::skip(&lack)?;
            return Ok(Completion::ignored_with(format!("needs {lack}")));
        }
        let alone = self.alone || self.uses_lab();
        let _turn = (alone.then(|| MACHINE.write()), (!alone).then(|| MACHINE.read()));
        let start = Instant::now();
        let outcome = panic::catch_unwind(AssertUnwindSafe(self.body));
        if std::env::var_os("SOFTVERBS_TIMES").is_some() {
            let company = if alone { "alone" } else { "together" };
            let (seconds, name) = (start.elapsed().as_secs_f64(), &self.name);
            let verdict = if outcome.is_ok() { "" } else { " FAILED" };
            eprintln!("TIME {seconds:.2} {company} {name}{verdict}");
        }
        let transcript = process::take_transcript();
        match outcome {
            Ok(()) => Ok(Completion::Completed),
            Err(_) => Err(format!("{}\n{transcript}", COMPLAINT.take()).into()),
        }
    }
}

thread_local! {
    /// The running test's panic message.
    static COMPLAINT: RefCell<String> = RefCell::default();
}

#[derive(Default)]
pub struct Plan(Vec<Test>);

impl Plan {
    pub fn add(
        &mut self,
        name: impl Into<String>,
        body: impl FnOnce() + Send + 'static,
    ) -> &mut Test {
        let body = Box::new(body);
        self.0.push(Test { name: name.into(), needs: Vec::new(), alone: false, long: false, body });
        self.0.last_mut().unwrap()
    }

    pub fn run(mut self, mut arguments: Arguments) -> ExitCode {
        let full = std::env::var("SOFTVERBS_FULL").as_deref() == Ok("1");
        self.0.retain(|test| full || !test.long);
        // The harness takes only one filter, and scripts/flakes has a list.
        if let Ok(names) = std::env::var("SOFTVERBS_TESTS") {
            self.0.retain(|test| names.lines().any(|name| name == test.name));
        }
        if let Ok(only) = std::env::var("SOFTVERBS_ONLY") {
            let only = Regex::new(&only).expect("SOFTVERBS_ONLY is a regular expression");
            self.0.retain(|test| only.is_match(&test.name));
            assert!(!self.0.is_empty(), "SOFTVERBS_ONLY matches no test");
        }
        // The guest takes a core for as long as it is up, so it comes last.
        self.0.sort_by_key(|test| (test.uses_lab(), test.alone));
        let trials =
            self.0.into_iter().map(|test| Trial::ignorable_test(test.name.clone(), || test.run()));

        // Most tests wait for longer than they compute.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        arguments.test_threads.get_or_insert(2 * cores);
        panic::set_hook(Box::new(|complaint| COMPLAINT.set(complaint.to_string())));
        let conclusion = libtest_mimic::run(&arguments, trials.collect());
        summary::print();
        conclusion.exit_code()
    }
}
