//! The program's commands, as a user meets them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_softverbs");

/// A home and a temporary folder of a test's own.
struct User(TempDir);

impl User {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("SV", PROGRAM);
        command.env("XDG_CACHE_HOME", self.path("cache")).env("SOFTVERBS_PORT", "127.0.0.1");
        command.env("SOFTVERBS_FABRIC", format!("commands-{}", std::process::id()));
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    fn softverbs(&self, arguments: &[&str]) -> Output {
        self.command("timeout").args(["120", PROGRAM]).args(arguments).output().unwrap()
    }

    /// Runs a script, in which `$SV` is the program, and returns what it printed.
    fn shell(&self, script: &str) -> String {
        succeeded(self.command("timeout").args(["120", "sh", "-ec", script]).output().unwrap())
    }
}

fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn assert_one_line(output: &Output, status: i32, mentioning: &str) {
    let text = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{text}");
    assert_eq!(text.lines().count(), 1, "{text}");
    assert!(text.starts_with("softverbs: ") && text.contains(mentioning), "{text}");
    assert!(output.stdout.is_empty());
}

#[test]
fn run_becomes_the_command() {
    let user = User::new();
    let mut command = user.command(PROGRAM);
    command.args(["run", "--", "sh", "-c", "echo $$; exit 7"]).stdout(Stdio::piped());
    let child = command.spawn().unwrap();
    let pid = child.id();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.stdout, output.status.code()), (format!("{pid}\n").into(), Some(7)));

    let killed = user.command(PROGRAM).args(["run", "sh", "-c", "kill -TERM $$"]).status();
    assert_eq!(killed.unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn run_leaves_signal_dispositions_as_it_found_them() {
    let user = User::new();
    for prelude in ["", "trap '' PIPE;"] {
        let show = "grep ^SigIgn /proc/self/status";
        let direct = user.shell(&format!("{prelude} {show}"));
        assert_eq!(user.shell(&format!("{prelude} $SV run -- {show}")), direct);
    }
}

#[test]
fn a_program_that_makes_no_rdma_call_loads_only_the_facades() {
    let maps = succeeded(User::new().softverbs(&["run", "cat", "/proc/self/maps"]));
    assert!(maps.contains("/libibverbs.so.1") && maps.contains("/librdmacm.so.1"));
    assert!(!maps.contains("libsoftverbs.so"));
}

#[test]
fn mistakes_get_one_line() {
    let user = User::new();
    fs::write(user.path("data"), "").unwrap();
    for (arguments, status, mentioning) in [
        (&[][..], 2, "subcommand"),
        (&["walk"], 2, "walk"),
        (&["run"], 2, "COMMAND"),
        (&["run", "--colour", "true"], 2, "--colour"),
        (&["run", "--direct", "yes", "true"], 1, "off, auto or open"),
        (&["env", "--fabric", "a/b"], 1, "a/b"),
        (&["devices", "--port", "absent0"], 1, "absent0"),
        (&["bench", "--millis", "0"], 2, "--millis"),
        (&["bench", "--client", "127.0.0.1:9"], 1, "nothing listens"),
        (&["env", "--dir"], 2, "--dir"),
        (&["env", "--dir", "a:b"], 1, "a:b"),
        (&["run", "--", "no such\nprogram"], 127, r"no such\nprogram: command not found"),
        (&["run", "--", "./data"], 126, "./data"),
    ] {
        assert_one_line(&user.softverbs(arguments), status, mentioning);
    }
}

#[test]
fn env_quotes_its_values_and_can_be_applied_twice() {
    let user = User::new();
    let printed = user.shell(
        r#"export LD_LIBRARY_PATH='/kept $(false)' ASAN_OPTIONS=detect_leaks=0
        first=$($SV env --dir "it's \`here\`"); eval "$first"
        test "$first" = "$($SV env --dir "it's \`here\`")"
        printenv LD_LIBRARY_PATH ASAN_OPTIONS
        grep -q "here./libibverbs.so.1" /proc/self/maps"#,
    );
    let folder = user.path("it's `here`");
    let asan = "detect_leaks=0:verify_asan_link_order=0";
    assert_eq!(printed, format!("{}:/kept $(false)\n{asan}\n", folder.display()));
}

#[test]
fn a_folder_with_the_users_own_libraries_stays_on_the_search_path() {
    let user = User::new();
    let printed = user.shell(
        r#"$SV env --dir ours >/dev/null; $SV env --dir mixed >/dev/null; touch mixed/libown.so
        LD_LIBRARY_PATH=ours:mixed $SV run printenv LD_LIBRARY_PATH"#,
    );
    assert_eq!(printed.split_once(':').unwrap().1, "mixed\n");
}

#[test]
fn a_space_anywhere_in_the_folder_is_warned_of() {
    let printed = User::new().shell("mkdir 'a b'; cd 'a b'; $SV env --dir lib 2>&1 >/dev/null");
    assert!(printed.contains("RPATH"), "{printed}");
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let user = User::new();
    user.shell("SOFTVERBS_SDP_ZERO_COPY= $SV run true");
    let printed = user.shell("SOFTVERBS_SEED= $SV fault add loss=1% --pid $$ 2>&1 || :");
    assert!(!printed.contains("--seed"), "{printed}");
}

#[test]
fn listing_devices_leaves_a_capture_alone() {
    let printed = User::new().shell("echo kept >x; $SV devices --capture x >/dev/null; cat x");
    assert_eq!(printed, "kept\n");
}

#[test]
fn run_nests_and_a_flag_beats_a_variable() {
    let user = User::new();
    assert_eq!(user.shell("$SV run env | sort"), user.shell("$SV run $SV run env | sort"));
    let show = "printenv SOFTVERBS_DIRECT";
    assert_eq!(user.shell(&format!("SOFTVERBS_DIRECT=open $SV run --direct off {show}")), "off\n");
}

#[test]
fn a_damaged_library_is_replaced() {
    let user = User::new();
    let folder = user.shell("$SV run printenv LD_LIBRARY_PATH");
    let library = Path::new(folder.trim()).join("libibverbs.so.1");
    let contents = fs::read(&library).unwrap();
    fs::write(&library, vec![0; contents.len()]).unwrap();
    user.shell("$SV run true");
    assert!(fs::read(&library).unwrap() == contents);
}

#[test]
fn a_folder_that_others_can_write_is_not_used() {
    let user = User::new();
    let first = user.shell("$SV run printenv LD_LIBRARY_PATH");
    let cache = Path::new(first.trim()).parent().unwrap();
    fs::set_permissions(cache, Permissions::from_mode(0o777)).unwrap();
    let second = user.shell("TMPDIR=$PWD $SV run printenv LD_LIBRARY_PATH");
    assert!(!Path::new(second.trim()).starts_with(cache), "{second}");
    assert_one_line(&user.softverbs(&["env", "--dir", cache.to_str().unwrap()]), 1, "other users");
}

#[test]
fn env_does_not_overwrite_the_real_libraries() {
    let user = User::new();
    fs::write(user.path("libibverbs.so.1"), "real").unwrap();
    assert_one_line(&user.softverbs(&["env", "--dir", "."]), 1, "rdma-core");
    assert_eq!(fs::read(user.path("libibverbs.so.1")).unwrap(), b"real");
}

#[test]
fn devices_lists_each_port_with_its_addresses() {
    let user = User::new();
    let table = succeeded(user.softverbs(&["devices"]));
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[2], row[3], row[6]], ["sv0", "1", "active", "127.0.0.1"]);

    let listed: Value = succeeded(user.softverbs(&["devices", "--json"])).parse().unwrap();
    assert_eq!((&listed[0]["name"], &listed[0]["guid"]), (&json!("sv0"), &json!(row[1])));
    assert_eq!(listed[0]["ports"][0]["gids"], json!(["127.0.0.1"]));
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let complete = |words: &str, before: &str, typed: &str| {
        User::new().shell(&format!(
            r#"$SV completions bash >script
            bash -c '. ./script; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
                _softverbs softverbs {typed} {before}; echo "${{COMPREPLY[*]}}"'"#
        ))
    };
    assert_eq!(complete("softverbs doc", "softverbs", "doc"), "doctor\n");
    assert_eq!(complete("softverbs run --expl", "run", "--expl"), "--explain\n");
}

#[test]
fn each_command_has_a_manual_page() {
    let user = User::new();
    assert!(succeeded(user.softverbs(&["man"])).contains(".TH softverbs 1"));
    succeeded(user.softverbs(&["man", "--dir", "man/man1"]));
    let page = fs::read_to_string(user.path("man/man1/softverbs-run.1")).unwrap();
    assert!(page.contains(r"\-\-transport"), "{page}");
    assert_one_line(&user.softverbs(&["man", "--dir", "/dev/null/man"]), 1, "/dev/null/man");
}

const OPERATIONS: [&str; 5] = ["send", "write", "read", "fetch-add", "compare-swap"];

#[test]
fn bench_measures_every_operation() {
    let user = User::new();
    let table = succeeded(user.softverbs(&["bench", "--millis", "5", "--direct", "off"]));
    for operation in OPERATIONS {
        assert!(
            table.lines().any(|row| row.starts_with(operation) && row.contains("µs")),
            "{table}"
        );
    }
    let report: Value =
        succeeded(user.softverbs(&["bench", "--millis", "5", "--json"])).parse().unwrap();
    for (index, operation) in OPERATIONS.into_iter().enumerate() {
        let row = &report["results"][index];
        assert_eq!(row["operation"], operation);
        assert!(row["p99_us"].as_f64().unwrap() >= row["median_us"].as_f64().unwrap());
        assert!(row["operations_per_second"].as_f64().unwrap() > 0.0);
        assert_eq!(row["bytes_per_second"].is_number(), index < 3);
    }
}

#[test]
fn bench_runs_as_separate_server_and_client() {
    let table = User::new().shell(
        r#"mkfifo said
        $SV bench --server 127.0.0.1:0 >said &
        read -r _ _ address <said
        $SV bench --millis 5 --client "$address"
        wait $!"#,
    );
    assert!(table.contains("compare-swap"), "{table}");
}
