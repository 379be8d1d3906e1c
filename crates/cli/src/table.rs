//! Columns of text for a terminal.

use std::fmt::Display;

/// Spells out whatever could move the cursor, change colours or reverse the text that follows.
pub fn printable(text: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|c| if steers(c) { c.escape_default().collect() } else { c.to_string() })
        .collect()
}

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

    pub fn add(&mut self, cells: &[&dyn Display]) {
        self.rows.push(cells.iter().map(|cell| printable(&cell.to_string())).collect());
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..self.to_the_right.len()).filter_map(width).collect();
        self.rows.iter().map(move |row| {
            let cells =
                row.iter().zip(&widths).zip(&self.to_the_right).map(|((cell, width), right)| {
                    if *right { format!("{cell:>width$}") } else { format!("{cell:width$}") }
                });
            cells.collect::<Vec<_>>().join("  ").trim_end().into()
        })
    }
}
