//! What came of the measurements, in the shape of `results.json`.

use serde::Serialize;

use super::row::{Row, Target};
use crate::statistics::Summary;

#[derive(Serialize)]
pub struct Results {
    pub date: String,
    pub machine: String,
    pub rounds: u32,
    pub rows: Vec<RowResult>,
    pub points: Vec<PointResult>,
}

#[derive(Serialize)]
pub struct RowResult {
    pub section: &'static str,
    pub title: String,
    pub unit: &'static str,
    pub target: Target,
    /// The peer's name, or nothing.
    pub peer: String,
    /// These are absent if a measurement failed.
    #[serde(flatten)]
    pub figures: Option<Figures>,
}

#[derive(Serialize)]
pub struct Figures {
    pub ours: Summary,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub theirs: Option<Summary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<Summary>,
    pub met: Option<bool>,
}

#[derive(Serialize)]
pub struct PointResult {
    pub plot: &'static str,
    pub series: &'static str,
    pub bytes: u32,
    #[serde(flatten)]
    pub summary: Summary,
}

impl RowResult {
    /// `summaries` has ours and then the peer's, or nothing if a measurement failed.
    pub fn new(section: &'static str, row: &Row, summaries: Vec<Summary>) -> Self {
        let mut summaries = summaries.into_iter();
        let figures = summaries.next().map(|ours| {
            let theirs = summaries.next();
            let ratio = theirs.as_ref().map(|theirs| ours.ratio_to(theirs));
            let met = row.target.is_met_by(ratio.as_ref().unwrap_or(&ours).median);
            Figures { ours, theirs, ratio, met }
        });
        let peer = row.peer.as_ref().map(|(name, _)| name.clone()).unwrap_or_default();
        Self {
            section,
            title: row.title.clone(),
            unit: row.unit,
            target: row.target,
            peer,
            figures,
        }
    }
}
