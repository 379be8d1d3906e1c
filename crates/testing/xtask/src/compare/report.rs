//! Writes the results as `results.json`, `results.md` and `sizes.png`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::results::{PointResult, Results, RowResult};
use super::row::Plot;
use crate::statistics::Summary;
use crate::system::Line;

/// Rounds to three significant digits, but keeps every digit before the point.
fn rounded(figure: f64) -> String {
    if figure == 0.0 {
        return "0".into();
    }
    let scale = 10f64.powf((2.0 - figure.abs().log10().floor()).max(0.0));
    ((figure * scale).round() / scale).to_string()
}

fn table_head(section: &str) -> String {
    format!(
        "\n### {section}\n\n\
         | Measurement | softverbs | Beside | Ratio | Range | Target | Met |\n\
         | --- | ---: | --- | ---: | --- | --- | --- |\n"
    )
}

fn table_line(row: &RowResult) -> String {
    let RowResult { title, unit, peer, .. } = row;
    let target = row.target.to_string().replace("<=", "≤").replace(">=", "≥");
    let Some(figures) = &row.figures else {
        return format!("| {title} | failed | {peer} |  |  | {target} |  |\n");
    };
    let amount = |it: &Summary| format!("{} {unit}", rounded(it.median)).trim_end().to_owned();
    let ours = amount(&figures.ours);
    let theirs = figures.theirs.as_ref().map(|theirs| format!("{peer}: {}", amount(theirs)));
    let ratio = figures.ratio.as_ref().map(|ratio| rounded(ratio.median));
    let (theirs, ratio) = (theirs.unwrap_or_default(), ratio.unwrap_or_default());
    let judged = figures.ratio.as_ref().unwrap_or(&figures.ours);
    let range = format!("{} to {}", rounded(judged.min), rounded(judged.max));
    let met = figures.met.map_or("", |met| if met { "yes" } else { "**no**" });
    format!("| {title} | {ours} | {theirs} | {ratio} | {range} | {target} | {met} |\n")
}

/// The last of `rows` in Markdown, after the head of a table if it is the first of its section.
pub fn last_row(rows: &[RowResult]) -> String {
    match rows {
        [] => String::new(),
        [.., previous, row] if previous.section == row.section => table_line(row),
        [.., row] => table_head(row.section) + &table_line(row),
    }
}

fn page(Results { machine, date, rounds, rows, .. }: &Results) -> String {
    let tables: String = (1..=rows.len()).map(|count| last_row(&rows[..count])).collect();
    format!(
        "{machine}; {date}. Medians of {rounds} rounds. The range and the target are those of the\n\
         ratio, where there is one.\n{tables}"
    )
}

/// A gnuplot data block, with a set of lines for each series.
fn data_block(plot: Plot, points: &[PointResult]) -> String {
    let (name, mut series) = (plot.name(), BTreeMap::<_, String>::new());
    for point in points.iter().filter(|point| point.plot == name) {
        let Summary { median, min, max, .. } = point.summary;
        let line = format!("{} {median} {min} {max}\n", point.bytes);
        series.entry(point.series).or_default().push_str(&line);
    }
    let sets: String =
        series.iter().map(|(title, lines)| format!("bytes {title:?}\n{lines}\n\n")).collect();
    format!("${name} << END\n{sets}END\n{name}_series = {}\n", series.len())
}

fn draw(points: &[PointResult]) -> Result<Vec<u8>> {
    let data = [Plot::Latency, Plot::Bandwidth].map(|plot| data_block(plot, points)).concat();
    let script = tempfile::NamedTempFile::new()?;
    fs::write(&script, data + include_str!("sizes.gnuplot"))?;
    let mut gnuplot = Line::new("gnuplot").arg(script.path()).command();
    let output = gnuplot.output().context("cannot start gnuplot")?;
    ensure!(output.status.success(), "gnuplot failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

pub fn write(results: &Results, folder: &Path) -> Result<()> {
    fs::write(folder.join("results.json"), serde_json::to_string_pretty(results)? + "\n")?;
    fs::write(folder.join("results.md"), page(results))?;
    // The plot of an earlier run must not be taken for this run's.
    let _ = fs::remove_file(folder.join("sizes.png"));
    if !results.points.is_empty() {
        fs::write(folder.join("sizes.png"), draw(&results.points)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::compare::programs::sockets::Sockperf;
    use crate::compare::row::{Table, Target};
    use crate::compare::testbed::Place;

    fn result(target: Target, has_peer: bool, samples: &[&[f64]]) -> RowResult {
        let (mut table, measurement) = (Table::new("S"), Place::OneHost.run(Sockperf::Udp));
        let row = table.row("T", "µs", measurement.clone()).target(target);
        if has_peer {
            row.beside("P", measurement);
        }
        RowResult::new("S", row, samples.iter().map(|it| Summary::of(it.to_vec())).collect())
    }

    #[test]
    fn figures_keep_three_digits_and_all_before_the_point() {
        let figures = [0.0, 0.012345, 0.6649, 1.0, 99.96, 12634.5, -3.217];
        assert_eq!(figures.map(rounded), ["0", "0.0123", "0.665", "1", "100", "12635", "-3.22"]);
    }

    #[test]
    fn the_target_is_for_the_ratio_where_there_is_one() {
        let beside = result(Target::AtMost(1.5), true, &[&[4.0, 6.0], &[4.0, 4.0]]);
        let line = "| T | 5 µs | P: 4 µs | 1.25 | 1 to 1.5 | ≤ 1.5 | yes |\n";
        assert_eq!(table_line(&beside), line);
        let alone = result(Target::AtMost(1.5), false, &[&[4.0, 6.0]]);
        assert_eq!(table_line(&alone), "| T | 5 µs |  |  | 4 to 6 | ≤ 1.5 | **no** |\n");
        let rows = [beside, alone];
        assert!(last_row(&rows[..1]).starts_with("\n### S\n") && last_row(&rows).starts_with('|'));
    }

    #[test]
    fn a_failed_row_has_no_figures() {
        let failed = result(Target::AtLeast(2.0), true, &[]);
        assert_eq!(table_line(&failed), "| T | failed | P |  |  | ≥ 2 |  |\n");
        let expected =
            json!({"section": "S", "title": "T", "unit": "µs", "target": ">= 2", "peer": "P"});
        assert_eq!(json!(failed), expected);
    }

    #[test]
    fn series_are_plotted_in_the_order_of_their_names() {
        let point = |plot, series| PointResult {
            plot,
            series,
            bytes: 8,
            summary: Summary::of(vec![1.0, 2.0]),
        };
        let points = [point("latency", "b"), point("bandwidth", "c"), point("latency", "a")];
        let expected = "$latency << END\nbytes \"a\"\n8 1.5 1 2\n\n\nbytes \"b\"\n8 1.5 1 2\n\n\n\
                        END\nlatency_series = 2\n";
        assert_eq!(data_block(Plot::Latency, &points), expected);
    }
}
