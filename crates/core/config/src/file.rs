//! The configuration file: TOML, with the options' keys at the top and a `[[device]]` table for
//! each device. Its format is in docs/configuration.md.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::limits::{Limit, MAX_DEVICES};
use crate::settings::Settings;
use crate::table::{Form, Setting};
use crate::text::{FileError, excerpt, read_text, suggest};

const MAX_MIB: u64 = 1;
/// The keys that are tables, and not options.
const DEVICE: &str = "device";
const LIMITS: &str = "limits";

type Key<'a> = Spanned<Cow<'a, str>>;
type Value<'a> = Spanned<DeValue<'a>>;

/// What a key sets.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Setting(&'static Setting),
    Limit(&'static Limit),
}

/// A value that has been checked, written as its variable would be.
#[derive(Clone)]
pub(crate) struct Entry {
    pub target: Target,
    pub text: String,
    pub line: usize,
}

impl Entry {
    /// An empty value leaves the default.
    pub fn store(&self, settings: &mut Settings) -> Result<(), String> {
        match self.target {
            Target::Setting(_) if self.text.is_empty() => Ok(()),
            Target::Setting(setting) => (setting.store)(settings, &self.text),
            Target::Limit(limit) => limit.store(&mut settings.limits, &self.text),
        }
    }
}

/// All that the file says of one device.
#[derive(Clone, Default)]
pub(crate) struct Section {
    /// By key.
    pub entries: BTreeMap<String, Entry>,
    /// Where its table begins.
    pub line: Option<usize>,
}

/// Reads the file's devices, of which there is at least one.
pub(crate) fn read(path: &Path) -> Result<Vec<Section>, FileError> {
    let text = open(path).and_then(|file| read_text(file, MAX_MIB));
    parse(path, &text.map_err(|error| FileError::new(path, None, error.to_string()))?)
}

fn open(path: &Path) -> std::io::Result<File> {
    // Opening a FIFO would otherwise wait for its writer.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() || path == Path::new("/dev/null") {
        return Ok(file);
    }
    Err(std::io::Error::other(
        "the configuration must be a plain file, since each process reads it",
    ))
}

pub(crate) fn parse(path: &Path, text: &str) -> Result<Vec<Section>, FileError> {
    let text = without_paste_marks(text);
    let source = Source { path, text: &text };
    let top = DeTable::parse(&text).map_err(|error| {
        let number = error.span().map(|span| source.line(span.start));
        let problem = match number.and_then(|number| text.lines().nth(number - 1)) {
            Some(line) => format!("{}, in `{}`", error.message(), excerpt(line.trim())),
            None => error.message().into(),
        };
        FileError::new(path, number, problem)
    })?;
    let (devices, shared): (Vec<_>, Vec<_>) =
        in_order(top.get_ref()).into_iter().partition(|(key, _)| key.get_ref() == DEVICE);
    let shared = Section { entries: source.entries(shared, true)?, line: None };
    let Some(&(key, devices)) = devices.first() else { return Ok(vec![shared]) };
    let tables = match devices.get_ref() {
        DeValue::Array(tables) => &tables[..],
        _ => std::slice::from_ref(devices),
    };
    if !(1..=MAX_DEVICES).contains(&tables.len()) {
        let problem =
            format!("there are {} devices, and from 1 to {MAX_DEVICES} are allowed", tables.len());
        return Err(
            source.error(tables.get(MAX_DEVICES).map_or(key.span(), Spanned::span).start, problem)
        );
    }
    let section = |table: &Value| {
        let at = table.span().start;
        let DeValue::Table(own) = table.get_ref() else {
            return Err(source.error(at, "begin each device with a line [[device]]"));
        };
        let mut entries = shared.entries.clone();
        entries.extend(source.entries(in_order(own), false)?);
        Ok(Section { entries, line: Some(source.line(at)) })
    };
    tables.iter().map(section).collect()
}

/// Sorts a table's entries by their place in the file, so that the first mistake is reported.
fn in_order<'a, 't>(table: &'a DeTable<'t>) -> Vec<(&'a Key<'t>, &'a Value<'t>)> {
    let mut pairs: Vec<_> = table.iter().collect();
    pairs.sort_by_key(|(key, _)| key.span().start);
    pairs
}

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
    }

    fn error(&self, offset: usize, problem: impl Into<String>) -> FileError {
        FileError::new(self.path, Some(self.line(offset)), problem)
    }

    /// The options and limits of the top level or of one device.
    fn entries(
        &self,
        pairs: Vec<(&Key, &Value)>,
        is_top: bool,
    ) -> Result<BTreeMap<String, Entry>, FileError> {
        let mut entries = BTreeMap::new();
        let mut add = |key: &Key, value: &Value, in_limits: bool| {
            let (name, at) = (key.get_ref().replace('-', "_"), key.span().start);
            let target =
                find(&name, in_limits, is_top).map_err(|problem| self.error(at, problem))?;
            let bad = |problem| self.error(at, format!("bad value for `{name}`: {problem}"));
            let text = self.text_of(target, value.get_ref()).map_err(bad)?;
            let entry = Entry { target, text, line: self.line(at) };
            entry
                .store(&mut Settings::default())
                .map_err(|problem| bad(format!("\"{}\": {problem}", excerpt(&entry.text))))?;
            match entries.insert(name.clone(), entry) {
                Some(first) => {
                    Err(self.error(at, format!("`{name}` is set on line {} too", first.line)))
                }
                None => Ok(()),
            }
        };
        for (key, value) in pairs {
            match value.get_ref() {
                DeValue::Table(limits) if key.get_ref() == LIMITS => {
                    in_order(limits)
                        .into_iter()
                        .try_for_each(|(key, value)| add(key, value, true))?;
                }
                _ if key.get_ref() == LIMITS => {
                    let problem = "`limits` must be a table: [limits], or [device.limits]";
                    return Err(self.error(key.span().start, problem));
                }
                _ => add(key, value, false)?,
            }
        }
        Ok(entries)
    }

    fn text_of(&self, target: Target, value: &DeValue) -> Result<String, String> {
        let Target::Setting(setting) = target else { return scalar(value) };
        match (setting.form, value) {
            (Form::List(between), DeValue::Array(items)) => {
                let items: Result<Vec<_>, _> =
                    items.iter().map(|item| scalar(item.get_ref())).collect();
                Ok(items?.join(between))
            }
            (Form::File | Form::SwitchOrFile, DeValue::String(path)) if setting.is_path(path) => {
                let folder = self.path.parent().unwrap_or(Path::new(""));
                Ok(folder.join(scalar(value)?).to_string_lossy().into())
            }
            (Form::File, DeValue::Boolean(_) | DeValue::Integer(_) | DeValue::Float(_)) => {
                Err("expected a file's name in quotes".into())
            }
            _ => scalar(value),
        }
    }
}

fn scalar(value: &DeValue) -> Result<String, String> {
    match value {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err("it is not valid text; save the file as UTF-8".into())
        }
        DeValue::String(text) => Ok(text.trim().into()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|error| error.to_string()),
        DeValue::Float(number) => Ok(number.as_str().into()),
        &DeValue::Boolean(on) => Ok(if on { "on" } else { "off" }.into()),
        other => Err(format!(
            "expected a string, a number, true or false, not this {}",
            other.type_str()
        )),
    }
}

fn find(name: &str, in_limits: bool, is_top: bool) -> Result<Target, String> {
    let setting = Setting::in_file().find(|setting| setting.key() == name);
    let limit = Limit::all().find(|limit| limit.key == name);
    let table = if is_top { "[limits]" } else { "[device.limits]" };
    match (setting, limit) {
        (Some(setting), _) if !in_limits => Ok(Target::Setting(setting)),
        (_, Some(limit)) if in_limits => Ok(Target::Limit(limit)),
        (Some(_), _) => Err(format!("`{name}` is not a limit; move it above {table}")),
        (_, Some(_)) => Err(format!("`{name}` is a limit; move it under {table}")),
        (None, None) => {
            let limits = Limit::all().map(|limit| limit.key.to_string());
            let tables = [LIMITS].into_iter().chain(is_top.then_some(DEVICE)).map(String::from);
            let others = Setting::in_file().map(Setting::key).chain(tables).filter(|_| !in_limits);
            Err(format!("unknown key `{}`{}", excerpt(name), suggest(name, others.chain(limits))))
        }
    }
}

/// Blanks what a terminal or a web page adds to copied text: prompts and code fences around it, and
/// no-break spaces outside its strings. The lines keep their numbers.
fn without_paste_marks(text: &str) -> String {
    let mut lines: Vec<String> = text
        .lines()
        .map(|line| {
            let (bare, quoted) = line.split_at(line.find(['"', '\'']).unwrap_or(line.len()));
            let kept = quoted.trim_end_matches(['\u{a0}', ' ']);
            bare.replace('\u{a0}', " ") + kept
        })
        .collect();
    let is_around = |line: &&mut String| {
        let line = line.trim();
        line.is_empty() || line.starts_with('#') || line.starts_with("```") || is_prompt(line)
    };
    lines.iter_mut().take_while(is_around).for_each(String::clear);
    lines.iter_mut().rev().take_while(is_around).for_each(String::clear);
    lines.join("\n")
}

/// Whether the line is a shell's prompt. No key or table's name begins as these prompts do, so a
/// mistyped line is never taken for one.
fn is_prompt(line: &str) -> bool {
    let Some(end) = line.find(['$', '#', '%', '>', '❯', '➜']) else { return false };
    // Python's environments put their name in front.
    let start = line[..end].rsplit(") ").next().unwrap_or_default();
    let is_shell = ["PS ", "bash-", "sh-", "~", "/"].iter().any(|shell| start.starts_with(shell));
    !start.contains(['=', '"', '\''])
        && (start.is_empty() || is_shell || start.contains('@') || start.contains(":\\"))
}
