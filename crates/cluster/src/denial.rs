//! Why a machine denies what a cluster needs, and how to allow it.

use serde::{Deserialize, Serialize};

const DOCKER_FIX: &str = "in Docker, start the container with --security-opt seccomp=unconfined \
                          --security-opt apparmor=unconfined --security-opt systempaths=unconfined";

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub cause: String,
    pub fix: String,
}

impl Denial {
    /// Explains why `action` has failed with `errno`, if a setting of the machine is to blame.
    pub(crate) fn explain(action: &str, errno: i32) -> Option<Self> {
        Self::from_files(action, errno, |path| std::fs::read_to_string(path).unwrap_or_default())
    }

    fn from_files(action: &str, errno: i32, read: impl Fn(&str) -> String) -> Option<Self> {
        let sysctl = |name: &str| read(&format!("/proc/sys/{}", name.replace('.', "/")));
        let denial = |cause: &str, fix: &str| Some(Self { cause: cause.into(), fix: fix.into() });
        let is_filtered = read("/proc/self/status").contains("Seccomp:\t2");
        match errno {
            libc::ENOSPC if action.contains("namespace") => {
                let limits = ["user", "net", "pid", "mnt", "ipc", "uts"]
                    .map(|kind| format!("user.max_{kind}_namespaces"))
                    .map(|name| (sysctl(&name).trim().parse().unwrap_or(u64::MAX), name));
                let (limit, name) = limits.into_iter().min_by_key(|(limit, _)| *limit)?;
                let cause = format!("namespaces are denied: {name} is {limit}");
                denial(&cause, &format!("run `sudo sysctl {name}={}`", limit.max(5000) * 2))
            }
            libc::EOPNOTSUPP if action.contains("switch") => denial(
                "the kernel lacks bridges or veth pairs",
                "run `sudo modprobe -a bridge veth`",
            ),
            libc::EPERM | libc::EACCES | libc::ENOSYS => {
                if sysctl("kernel.unprivileged_userns_clone").trim() == "0" {
                    let fix = "run `sudo sysctl kernel.unprivileged_userns_clone=1`";
                    denial("user namespaces are denied to ordinary users", fix)
                } else if is_filtered {
                    denial(
                        &format!(
                            "a seccomp filter or the sandbox denies user namespaces (cannot {action})"
                        ),
                        DOCKER_FIX,
                    )
                } else if sysctl("kernel.apparmor_restrict_unprivileged_userns").trim() == "1" {
                    let fix = "install softverbs' Debian package, which has a profile, or run \
                               `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`";
                    denial("AppArmor denies user namespaces", fix)
                } else {
                    let cause =
                        format!("a container or a chroot denies user namespaces (cannot {action})");
                    denial(&cause, DOCKER_FIX)
                }
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fix(errno: i32, files: &[(&str, &str)]) -> Option<String> {
        let read = |path: &str| {
            let found = files.iter().find(|(name, _)| path.ends_with(name));
            found.map(|(_, text)| text.to_string()).unwrap_or_default()
        };
        Denial::from_files("make a user namespace", errno, read).map(|denial| denial.fix)
    }

    #[test]
    fn each_setting_has_its_own_fix() {
        let ubuntu = ("apparmor_restrict_unprivileged_userns", "1\n");
        let docker = ("status", "NoNewPrivs:\t0\nSeccomp:\t2\n");
        let cases: [(i32, &[_], &str); 5] = [
            (libc::EACCES, &[ubuntu], "apparmor_restrict_unprivileged_userns=0"),
            (libc::EPERM, &[ubuntu, docker], "seccomp=unconfined"),
            (libc::EPERM, &[("unprivileged_userns_clone", "0\n")], "userns_clone=1"),
            (libc::EPERM, &[], "systempaths=unconfined"),
            (libc::ENOSPC, &[("max_net_namespaces", "0\n")], "user.max_net_namespaces=10000"),
        ];
        for (errno, files, expected) in cases {
            assert!(fix(errno, files).unwrap().contains(expected), "{files:?}");
        }
        assert_eq!(fix(libc::ENOMEM, &[ubuntu]), None);
    }
}
