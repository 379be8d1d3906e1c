//! Tables and JSON for a terminal. Control characters from other processes or files are escaped.

use std::fmt::Display;
use std::io::{self, Write};

const GAP: &str = "  ";

/// Whether it could move the cursor, change colours or reverse the text that follows.
fn controls_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the characters that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if controls_terminal(c) { c.escape_default().collect() } else { c.to_string() })
        .collect()
}

/// Escapes the same characters as [`printable`], some of which serde_json leaves as they are.
pub fn write_json(out: &mut impl Write, value: &serde_json::Value) -> io::Result<()> {
    let mut text = String::new();
    for c in format!("{value:#}\n").chars() {
        if controls_terminal(c) && c != '\n' {
            text += &format!("\\u{:04x}", u32::from(c))
        } else {
            text.push(c)
        }
    }
    out.write_all(text.as_bytes())
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A heading, as for [`Table::new`], and what gives a row its cell under that.
pub type Column<T> = (&'static str, fn(&T) -> String);

pub struct Table {
    to_the_right: Vec<bool>,
    /// The headings come first.
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that begins with `>` has its column aligned to the right.
    pub fn new(headings: &[&str]) -> Self {
        Self {
            to_the_right: headings.iter().map(|heading| heading.starts_with('>')).collect(),
            rows: vec![headings.iter().map(|it| it.trim_start_matches('>').into()).collect()],
        }
    }

    pub fn of<T>(rows: &[T], columns: &[Column<T>]) -> Self {
        let mut table = Self::new(&columns.iter().map(|column| column.0).collect::<Vec<_>>());
        let cells = |row| columns.iter().map(|(_, cell)| printable(&cell(row))).collect();
        table.rows.extend(rows.iter().map(cells));
        table
    }

    pub fn add(&mut self, cells: &[&dyn Display]) {
        self.rows.push(cells.iter().map(|cell| printable(&cell.to_string())).collect());
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.lines_within(usize::MAX)
    }

    /// Leaves out the columns that do not fit, since half an address or number would mislead.
    pub fn lines_within(&self, room: usize) -> impl Iterator<Item = String> {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let mut widths: Vec<_> = (0..self.to_the_right.len()).filter_map(width).collect();
        while widths.len() > 1
            && widths.iter().sum::<usize>() + GAP.len() * (widths.len() - 1) > room
        {
            widths.pop();
        }
        self.rows.iter().map(move |row| {
            let cells =
                row.iter().zip(&widths).zip(&self.to_the_right).map(|((cell, width), right)| {
                    if *right { format!("{cell:>width$}") } else { format!("{cell:width$}") }
                });
            cells.collect::<Vec<_>>().join(GAP).trim_end().into()
        })
    }
}
