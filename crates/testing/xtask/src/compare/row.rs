//! What a section is made of: the rows of a table, or the points of a plot.

use std::fmt;
use std::rc::Rc;

use serde::{Serialize, Serializer};

use super::programs::Program;
use super::testbed::Place;

/// A program in a place.
#[derive(Clone, Debug)]
pub struct Measurement {
    pub place: Place,
    pub program: Rc<dyn Program>,
}

impl Place {
    pub fn run(self, program: impl Program + 'static) -> Measurement {
        Measurement { place: self, program: Rc::new(program) }
    }
}

/// A bound on the ratio to the peer, or without a peer on the figure itself.
#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
    Above(f64),
}

impl Target {
    pub fn is_met_by(self, figure: f64) -> Option<bool> {
        match self {
            Target::None => None,
            Target::AtMost(bound) => Some(figure <= bound),
            Target::AtLeast(bound) => Some(figure >= bound),
            Target::Above(bound) => Some(figure > bound),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::None => Ok(()),
            Target::AtMost(bound) => write!(formatter, "<= {bound}"),
            Target::AtLeast(bound) => write!(formatter, ">= {bound}"),
            Target::Above(bound) => write!(formatter, "> {bound}"),
        }
    }
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

pub struct Row {
    pub title: String,
    pub unit: &'static str,
    pub ours: Measurement,
    pub peer: Option<(String, Measurement)>,
    pub target: Target,
    pub is_measured_once: bool,
}

impl Row {
    pub fn beside(&mut self, name: impl Into<String>, peer: Measurement) -> &mut Self {
        self.peer = Some((name.into(), peer));
        self
    }

    pub fn target(&mut self, target: Target) -> &mut Self {
        self.target = target;
        self
    }

    /// Takes one sample, whatever `--rounds` says.
    pub fn once(&mut self) -> &mut Self {
        self.is_measured_once = true;
        self
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Plot {
    Latency,
    Bandwidth,
}

impl Plot {
    /// Its name in `results.json` and in `sizes.gnuplot`.
    pub fn name(self) -> &'static str {
        match self {
            Plot::Latency => "latency",
            Plot::Bandwidth => "bandwidth",
        }
    }
}

/// One message size in a plot, with a measurement for each series.
pub struct Point {
    pub plot: Plot,
    pub bytes: u32,
    pub series: Vec<(&'static str, Measurement)>,
}

impl Point {
    pub fn title(&self) -> String {
        format!("{}, {} B", self.plot.name(), self.bytes)
    }
}

#[derive(Default)]
pub struct Table {
    pub heading: &'static str,
    pub rows: Vec<Row>,
    pub points: Vec<Point>,
}

impl Table {
    pub fn new(heading: &'static str) -> Self {
        Self { heading, ..Self::default() }
    }

    pub fn row(
        &mut self,
        title: impl Into<String>,
        unit: &'static str,
        ours: Measurement,
    ) -> &mut Row {
        let (title, target) = (title.into(), Target::None);
        self.rows.push(Row { title, unit, ours, peer: None, target, is_measured_once: false });
        self.rows.last_mut().expect("it has just been added")
    }
}
