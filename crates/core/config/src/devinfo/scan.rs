//! Finding the fields of `ibv_devinfo` in text that has been through terminals, logs and web pages.
//!
//! A field is recognised by its key wherever it stands. So whatever precedes it on its line does no
//! harm, and nor does the loss of line ends.

use crate::limits::Limit;

/// What a field's value goes into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Device,
    Port,
    /// No setting corresponds to it.
    Nothing,
}

/// The device's limits are keys too.
const OF_DEVICE: &str =
    "hca_id,transport,fw_ver,vendor_id,vendor_part_id,hw_ver,board_id,phys_port_cnt,atomic_cap";
const OF_PORT: &str =
    "port,state,max_mtu,active_mtu,link_layer,max_msg_sz,active_width,active_speed,port_lmc";
const OF_NOTHING: &str = "node_guid,sys_image_guid,page_size_cap,device_cap_flags,\
    device_cap_flags_ex,Unknown flags,max_ee_rd_atom,max_res_rd_atom,max_ee_init_rd_atom,max_ee,\
    max_rdd,max_raw_ipv6_qp,max_raw_ethy_qp,max_total_mcast_qp_attach,max_fmr,max_map_per_fmr,\
    max_pkeys,max_comp_cntr,comp_cntr_caps,local_ca_ack_delay,general_odp_caps,rc_odp_caps,\
    uc_odp_caps,ud_odp_caps,xrc_odp_caps,completion timestamp_mask,hca_core_clock,raw packet caps,\
    tso_caps,max_tso,supported_qp,rss_caps,max_rwq_indirection_tables,\
    max_rwq_indirection_table_size,rx_hash_function,rx_hash_fields_mask,max_wq_type_rq,\
    packet_pacing_caps,qp_rate_limit_min,qp_rate_limit_max,max_rndv_hdr_size,max_num_tags,max_ops,\
    flags,cq moderation caps,max_cq_count,max_cq_period,maximum available device memory,\
    num_comp_vectors,sm_lid,port_lid,port_cap_flags,port_cap_flags2,max_vl_num,\
    bad_pkey_cntr,qkey_viol_cntr,sm_sl,pkey_tbl_len,gid_tbl_len,subnet_timeout,init_type_reply,\
    effective_speed,phys_state";
/// Lines of capabilities that have no key end in these, or in a name in capitals.
const CAPABILITIES: [&str; 3] = ["not supported", "offload", "Delay drop"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Key {
    Named(&'static str, Scope),
    Gid(usize),
}

/// What one line holds.
pub(super) struct Line {
    /// Counted from 1.
    pub number: usize,
    pub text: String,
    pub fields: Vec<(Key, String)>,
}

impl Line {
    pub fn is_blank(&self) -> bool {
        !self.text.contains(char::is_alphanumeric)
    }

    pub fn names_a_capability(&self) -> bool {
        let last = self.text.split_whitespace().next_back().unwrap_or_default();
        let is_name = last.starts_with(|c: char| c.is_ascii_uppercase())
            && last.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
        is_name || CAPABILITIES.iter().any(|end| self.text.ends_with(end))
    }
}

pub(super) fn lines(text: &str) -> Vec<Line> {
    let scopes = [(OF_PORT, Scope::Port), (OF_DEVICE, Scope::Device), (OF_NOTHING, Scope::Nothing)];
    let listed =
        scopes.into_iter().flat_map(|(keys, scope)| keys.split(',').map(move |it| (it, scope)));
    let limits = Limit::all().filter(|it| it.range.is_some()).map(|it| (it.key, Scope::Device));
    let keys: Vec<_> = listed.chain(limits).collect();
    let mut all = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        for text in without_markup(line).lines() {
            let words: Vec<_> = text.split_whitespace().collect();
            let text = words.join(" ");
            all.push(Line { number, fields: fields(&text, &keys), text });
        }
    }
    all
}

/// Takes out a terminal's colours, and the escapes and marks of Markdown, HTML and JSON.
fn without_markup(line: &str) -> String {
    const MARKS: [(&str, &str); 16] = [
        ("\\n", "\n"),
        ("\\r", ""),
        ("\\t", " "),
        ("\\_", "_"),
        ("\\[", "["),
        ("\\]", "]"),
        ("<br>", "\n"),
        ("<br/>", "\n"),
        ("<br />", "\n"),
        ("&nbsp;", " "),
        ("&gt;", " "),
        ("**", ""),
        ("`", " "),
        ("|", " "),
        ("\u{200b}", ""),
        ("\u{ff1a}", ":"),
    ];
    let mut parts = line.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let rest =
        parts.map(|part| part.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |it| it.1));
    let plain: String = [first].into_iter().chain(rest).collect();
    MARKS.iter().fold(plain, |line, (mark, plain)| line.replace(mark, plain))
}

/// The key that `text` ends in, and where it begins.
fn key_at_end(text: &str, keys: &[(&'static str, Scope)]) -> Option<(Key, usize)> {
    if let Some(index) = text.strip_suffix(']') {
        let start = index.trim_end_matches(|c: char| c.is_ascii_digit() || c == ' ');
        let key = Key::Gid(index[start.len()..].trim().parse().ok()?);
        return Some((key, start.strip_suffix("GID[")?.len()));
    }
    keys.iter().find_map(|&(name, scope)| {
        let before = text.strip_suffix(name)?;
        // A prompt may lack its line end.
        let is_whole =
            name == "hca_id" || !before.ends_with(|c: char| c.is_alphanumeric() || c == '_');
        is_whole.then_some((Key::Named(name, scope), before.len()))
    })
}

/// A value reaches to the next key.
fn fields(line: &str, keys: &[(&'static str, Scope)]) -> Vec<(Key, String)> {
    let (mut fields, mut value_start) = (Vec::<(Key, String)>::new(), 0);
    let mut end_value = |fields: &mut Vec<(Key, String)>, end: usize, next: usize| {
        let value = &line[std::mem::replace(&mut value_start, next)..end];
        fields.last_mut().into_iter().for_each(|last| last.1 = value.trim().into());
    };
    for (colon, _) in line.match_indices(':') {
        if let Some((key, start)) = key_at_end(line[..colon].trim_end(), keys) {
            end_value(&mut fields, start, colon + 1);
            fields.push((key, String::new()));
        }
    }
    end_value(&mut fields, line.len(), 0);
    fields
}
