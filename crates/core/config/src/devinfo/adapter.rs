//! The fields of the output, sorted into adapters and ports.

use std::collections::BTreeMap;

use super::Problem;
use super::scan::{self, Key, Scope};
use crate::text::excerpt;

/// The fields of a device or of a port, each with the number of its line.
#[derive(Default)]
pub(super) struct Fields(BTreeMap<&'static str, (usize, String)>);

#[derive(Default)]
pub(super) struct Port {
    pub fields: Fields,
    pub gids: BTreeMap<usize, (usize, String)>,
}

#[derive(Default)]
pub(super) struct Adapter {
    pub name: String,
    pub line: usize,
    pub fields: Fields,
    pub ports: Vec<Port>,
    /// The keys of the fields for which there is no setting.
    pub unused: Vec<&'static str>,
}

impl Fields {
    pub fn get(&self, key: &str) -> Option<(usize, &str)> {
        self.0.get(key).map(|(line, value)| (*line, value.as_str()))
    }

    pub fn says(&self, key: &str, word: &str) -> bool {
        self.get(key).is_some_and(|(_, value)| value.to_ascii_uppercase().contains(word))
    }

    /// The number that a value such as `0xffff` or `1024 (3)` begins with.
    pub fn number(&self, key: &str) -> Result<Option<i128>, Problem> {
        let Some((_, value)) = self.get(key) else { return Ok(None) };
        let word = value.split('(').next().unwrap_or_default().trim();
        let number = match word.strip_prefix("0x") {
            Some(digits) => i128::from_str_radix(digits, 16),
            None => word.parse(),
        };
        number.map(Some).map_err(|_| self.bad(key, "expected a number"))
    }

    /// The number in brackets, in a value such as `4X (2)`.
    pub fn code(&self, key: &str) -> Option<u32> {
        self.get(key)?.1.split_once('(')?.1.split_once(')')?.0.trim().parse().ok()
    }

    pub fn bad(&self, key: &str, problem: &str) -> Problem {
        let (line, value) = self.get(key).unzip();
        (
            line,
            format!("bad value for `{key}`: \"{}\": {problem}", excerpt(value.unwrap_or_default())),
        )
    }
}

impl Adapter {
    fn take(&mut self, line: usize, key: Key, value: String) -> Result<(), String> {
        let repeated = |key: &str, first: usize, start: &str| {
            Err(format!("`{key}` is on line {first} too; is a line with `{start}:` missing?"))
        };
        let no_port = || "this belongs to a port; is a line with `port:` missing?".to_string();
        match key {
            Key::Named("port", _) => self.ports.push(Port::default()),
            // The capabilities of tag matching repeat it.
            Key::Named("max_sge", _)
                if self.unused.contains(&"max_ops") && self.ports.is_empty() => {}
            Key::Named(key, Scope::Nothing) if self.unused.contains(&key) => {}
            Key::Named(key, Scope::Nothing) => self.unused.push(key),
            Key::Named(key, Scope::Device) => {
                if let Some((first, _)) = self.fields.0.insert(key, (line, value)) {
                    return repeated(key, first, "hca_id");
                }
            }
            Key::Named(key, Scope::Port) => {
                let port = self.ports.last_mut().ok_or_else(no_port)?;
                if let Some((first, _)) = port.fields.0.insert(key, (line, value)) {
                    return repeated(key, first, "port");
                }
            }
            Key::Gid(index) => {
                let port = self.ports.last_mut().ok_or_else(no_port)?;
                if let Some((first, _)) = port.gids.insert(index, (line, value)) {
                    return repeated(&format!("GID[{index}]"), first, "port");
                }
            }
        }
        Ok(())
    }
}

/// Each line that is not part of the output gets a warning.
pub(super) fn parse(text: &str, warnings: &mut Vec<Problem>) -> Result<Vec<Adapter>, Problem> {
    let mut adapters: Vec<Adapter> = Vec::new();
    let mut lines = scan::lines(text).into_iter().filter(|line| !line.is_blank()).peekable();
    while let Some(mut line) = lines.next() {
        // A narrow window has put the value on the next line.
        if let Some((key, value)) = line.fields.last_mut()
            && value.is_empty()
            && !matches!(key, Key::Named(_, Scope::Nothing))
            && let Some(next) = lines.next_if(|next| next.fields.is_empty())
        {
            *value = next.text.trim_start_matches(['>', ' ']).into();
        }
        let mut is_read = !adapters.is_empty() && line.names_a_capability();
        for (key, value) in line.fields {
            if matches!(key, Key::Named("hca_id", _)) {
                adapters.push(Adapter { name: value, line: line.number, ..Adapter::default() });
            } else if let Some(adapter) = adapters.last_mut() {
                let taken = adapter.take(line.number, key, value);
                taken.map_err(|problem| (Some(line.number), problem))?;
            }
            is_read = !adapters.is_empty();
        }
        if !is_read {
            let why = if adapters.is_empty() {
                "it comes before `hca_id:`"
            } else {
                "it has no known field"
            };
            warnings
                .push((Some(line.number), format!("skipped \"{}\": {why}", excerpt(&line.text))));
        }
    }
    Ok(adapters)
}
