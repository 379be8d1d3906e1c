//! Four-rank jobs of Open MPI and MPICH, on one host and on two.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::add;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::stage;

/// Leaves UCX no way but the device.
const ONLY_VERBS: &str = "env UCX_TLS=rc_verbs,ud_verbs,self";
/// Debian turns these components off, and Open MPI would take UCX only on a Mellanox adapter.
const OVER_UCX: &str =
    "--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";
const OVER_OFI: &str =
    "--mca pml cm --mca mtl ofi --mca osc pt2pt --mca mtl_ofi_provider_include verbs;ofi_rxm";

#[derive(Clone, Copy)]
enum Mpi {
    /// With the options that choose its components.
    Open(&'static str),
    Mpich,
}

impl Mpi {
    fn compiler(self) -> &'static str {
        match self {
            Mpi::Open(_) => "mpicc.openmpi",
            Mpi::Mpich => "mpicc.mpich",
        }
    }

    fn program(self, pair: &Pair) -> &'static str {
        let name = if matches!(self, Mpi::Mpich) { "check-mpich" } else { "check-openmpi" };
        let line = pair.server.host.run(&format!("{} -show", self.compiler()));
        stage::compile(
            name,
            "../../../examples/cluster/mpi_check.c",
            line.split_once(' ').unwrap().1,
        )
    }

    fn mpirun(self) -> String {
        match self {
            Mpi::Open(components) => format!(
                "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -np 4 \
                 --mca mpi_yield_when_idle 1 --mca btl self {components}"
            ),
            Mpi::Mpich => "mpirun.mpich -np 4 -genv MPIR_CVAR_NOLOCAL 1".into(),
        }
    }
}

/// Writes what stands in for ssh: it runs a command on the second host, under another host name and
/// in a fresh environment.
fn remote_shell(pair: &Pair, folder: &Path) -> PathBuf {
    let script = format!(
        "#!/bin/sh\nshift\nexec nsenter --net={} unshare --uts \
         env -i PATH=\"$PATH\" TMPDIR=\"$TMPDIR\" XDG_CACHE_HOME=\"$XDG_CACHE_HOME\" \
         sh -c \"hostname second; $*\"\n",
        pair.client.host.path().unwrap()
    );
    let path = folder.join("remote-shell");
    fs::write(&path, script).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

/// As on a cluster, mpirun starts `softverbs run` for each rank. It needs root to change host.
fn on_two_hosts(pair: &Pair, mpi: Mpi, scratch: &Path) -> String {
    let (first, second) = (pair.server.address, pair.client.address);
    let shell = remote_shell(pair, scratch);
    let hosts = match mpi {
        Mpi::Open(_) => format!("-H {first}:2,{second}:2 --mca plm_rsh_agent"),
        Mpi::Mpich => {
            format!("-hosts {first}:2,{second}:2 -iface eth0 -launcher rsh -launcher-exec")
        }
    };
    pair.server.host.run(&format!(
        "TMPDIR={} XDG_CACHE_HOME={} {} {hosts} {} softverbs run {} -- {ONLY_VERBS} {}",
        scratch.display(),
        stage::folder().display(),
        mpi.mpirun().replace(';', r"\;"),
        shell.display(),
        pair.server.options,
        mpi.program(pair)
    ))
}

fn job(link: Link, pair: &Pair, mpi: Mpi) {
    let scratch = stage::scratch();
    let output = if link.is_shared_memory() {
        let (folder, mpirun, program) = (scratch.path().display(), mpi.mpirun(), mpi.program(pair));
        pair.server.start(&format!("{ONLY_VERBS} TMPDIR={folder} {mpirun} {program}")).succeeds()
    } else {
        on_two_hosts(pair, mpi, scratch.path())
    };
    for rank in 0..4 {
        assert_mentions(&output, &[&format!("rank {rank} of 4 verified")]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    let (ucx, ofi) = (("open_mpi_ucx", Mpi::Open(OVER_UCX)), ("open_mpi_ofi", Mpi::Open(OVER_OFI)));
    let mpich = ("mpich", Mpi::Mpich);
    let jobs = [
        (Link::Shm, ucx),
        (Link::Shm, mpich),
        (Link::Veth, ucx),
        (Link::Veth, ofi),
        (Link::Veth, mpich),
        (Link::Iwarp, ofi),
        (Link::IbShm, ucx),
    ];
    for (link, (name, mpi)) in jobs {
        // Sendrecv, Put and Get each move 256 KiB for each rank, and half of that between two hosts.
        let bytes = if link.is_shared_memory() { 3 << 20 } else { 3 << 19 };
        add(plan, link, (name, mpi.compiler()), (20, bytes), move |pair| job(link, pair, mpi))
            .needs(&[Need::Compiler]);
    }
}
