//! Has the C compiler compare every declaration with the system's headers.
//!
//! `CC` chooses the compiler and `CPATH` other headers.

use std::collections::HashSet;
use std::io::Write;
use std::process::{Command, Stdio};

pub struct Structure {
    pub name: &'static str,
    pub c_type: &'static str,
    pub size: usize,
    pub align: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

pub struct Constant {
    pub name: &'static str,
    pub value: i128,
}

const INCLUDES: &str = "#include <stddef.h>
#include <infiniband/verbs.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
";

/// The only names that headers may lack: those added after rdma-core 39.
const RECENT: &str = "
    ibv_mr_init_attr active_speed_ex arg wr_atomic_write wr_flush
    free_buf alloc_buf dm_export_dmabuf_fd reg_mr_ex dealloc_dmah alloc_dmah
    IBV_QP_EX_WITH_ATOMIC_WRITE IBV_QP_EX_WITH_FLUSH IBV_RATE_800_GBPS IBV_RATE_1200_GBPS
    IBV_REG_MR_MASK_IOVA IBV_REG_MR_MASK_ADDR IBV_REG_MR_MASK_BUF
    IBV_ODP_SUPPORT_FLUSH IBV_ODP_SUPPORT_ATOMIC_WRITE
    IBV_FLUSH_GLOBAL IBV_FLUSH_PERSISTENT IBV_FLUSH_MR
    IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC
    IBV_WR_FLUSH RAI_SA IBV_EVENT_DEVICE_SPEED_CHANGE
    RDMA_CM_EVENT_ADDRINFO_RESOLVED RDMA_CM_EVENT_ADDRINFO_ERROR RDMA_CM_EVENT_USER";

/// Returns the compiler's output, or its complaints.
fn compile(arguments: &[&str], body: &str) -> Result<String, String> {
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .args(arguments)
        .args(["-x", "c", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| error.to_string())?;
    write!(compiler.stdin.take().unwrap(), "{INCLUDES}{body}").unwrap();
    let output = compiler.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn is_recent(name: &str) -> bool {
    RECENT.split_whitespace().any(|recent| recent == name)
}

/// C expressions that hold if the structure matches. Recent fields that the headers lack lie at
/// one end, and the rest must match without them.
fn claims(structure: &Structure) -> Vec<String> {
    let Structure { c_type, size, align, fields, .. } = *structure;
    let (absent, present): (Vec<&Field>, Vec<&Field>) =
        fields.iter().partition(|Field { name, .. }| {
            is_recent(name) && check(&[format!("sizeof((({c_type} *)0)->{name})")]).is_err()
        });
    let start = present[0].offset;
    let appended = absent.iter().find(|field| field.offset > start);
    let end = appended.map_or(size, |field| field.offset.next_multiple_of(align));

    let mut claims = vec![
        format!("sizeof({c_type}) == {}", end - start),
        format!("_Alignof({c_type}) == {align}"),
    ];
    for Field { name, offset, size } in present {
        let name = name.trim_start_matches("r#");
        claims.push(format!("offsetof({c_type}, {name}) == {}", offset - start));
        claims.push(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
    }
    claims
}

fn check(claims: &[String]) -> Result<String, String> {
    let assertion = |claim| format!("_Static_assert({claim}, \"{claim}\");\n");
    compile(&["-fsyntax-only"], &claims.iter().map(assertion).collect::<String>())
}

#[test]
fn declarations_match_the_system_headers() {
    let headers = match compile(&["-E", "-dD"], "") {
        Ok(headers) => headers,
        Err(error) => {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "no RDMA headers: {error}");
            eprintln!("SKIPPED: the layout check needs libibverbs-dev and librdmacm-dev");
            return;
        }
    };
    let words: HashSet<_> = headers.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let absent = |name: &str| !words.contains(name) && is_recent(name);

    let structures = crate::STRUCTURES.iter().copied().flatten().filter(|s| !absent(s.name));
    let constants = crate::CONSTANTS.iter().copied().flatten().filter(|c| !absent(c.name));
    let all: Vec<_> = structures
        .flat_map(claims)
        .chain(constants.map(|Constant { name, value }| format!("{name} == {value}ULL")))
        .collect();
    if let Err(complaints) = check(&all) {
        panic!("{complaints}");
    }
    assert!(check(&["sizeof(struct ibv_sge) == 17".into()]).is_err(), "a false claim passed");
}

/// Older headers cannot vouch for the structures that have grown since.
#[test]
#[cfg(target_arch = "x86_64")]
fn grown_structures_have_the_sizes_of_rdma_core_65() {
    assert_eq!(size_of::<crate::verbs_context>(), 696);
    assert_eq!(size_of::<crate::ibv_port_attr>(), 56);
    assert_eq!(size_of::<crate::ibv_qp_ex>(), 360);
}
