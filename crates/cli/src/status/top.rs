//! The `top` command: `status` again and again, as rates.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Wrap};
use ratatui::{DefaultTerminal, Frame};
use softverbs_config::units::parse_seconds;
use softverbs_engine::control::is_stopped;
use softverbs_engine::status::{DeviceStatus, QpStatus};

use super::format::{NO_PROCESSES, drops, fill, last_error, peer, qpn, scaled, total};
use super::gather::{Filter, Process, ProcessState, Source};
use crate::failure::Failure;
use crate::table::{Column, Table, or_dash, printable};

/// How soon a new sample or a signal is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    filter: Filter,
    /// The time between samples
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let interval = parse_seconds(text).ok();
    interval
        .filter(|it| (0.1..=3600.0).contains(&it.as_secs_f64()))
        .ok_or("expected a number from 0.1 to 3600")
}

/// Bytes sent and received, messages both ways, retries and drops.
type Counts = [u64; 5];
type Rates = Option<[f64; 5]>;
/// What identifies a row from one sample to the next.
#[derive(PartialEq)]
struct RowKey {
    host: Option<String>,
    fabric: String,
    pid: Option<i32>,
    hidden_pid: Option<u32>,
    device: Option<String>,
}

fn qp_counts(qp: &QpStatus) -> Counts {
    let sum = total(&qp.traffic);
    let messages = sum.messages_sent + sum.messages_received;
    [sum.bytes_sent, sum.bytes_received, messages, qp.retries + qp.rnr_retries, 0]
}

/// Retries are left at 0. Their rate is summed over the QPs, since those come and go.
fn device_counts(device: &DeviceStatus) -> Counts {
    let sum = total(&device.traffic);
    let messages = sum.messages_sent + sum.messages_received;
    [sum.bytes_sent, sum.bytes_received, messages, 0, device.dropped.values().sum()]
}

/// A device, or a process that has not answered.
struct DeviceRow {
    key: RowKey,
    name: String,
    state: ProcessState,
    device: DeviceStatus,
    rates: Rates,
    /// In the order of the device's QPs.
    qp_rates: Vec<Rates>,
}

fn rows(processes: Vec<Process>, before: &[DeviceRow], seconds: f64) -> Vec<DeviceRow> {
    let per_second = |new: Counts, old: Counts| {
        std::array::from_fn(|i| new[i].saturating_sub(old[i]) as f64 / seconds)
    };
    let mut rows = Vec::new();
    for mut process in processes {
        let devices = std::mem::take(&mut process.devices);
        let silent = devices.is_empty().then_some(None);
        for device in devices.into_iter().map(Some).chain(silent) {
            let (fabric, pid, hidden_pid) =
                (process.fabric.clone(), process.pid, process.hidden_pid);
            let name = device.as_ref().map(|device| device.name.clone());
            let key = RowKey { host: process.host.clone(), fabric, pid, hidden_pid, device: name };
            let old = before.iter().find(|row| row.key == key && device.is_some());
            let device = device.unwrap_or_default();
            let old_qps = old.iter().flat_map(|old| &old.device.qps);
            let old_qps: HashMap<_, _> = old_qps.map(|qp| (qp.number, qp_counts(qp))).collect();
            let old_counts = |qp: &QpStatus| old_qps.get(&qp.number).copied().unwrap_or_default();
            let qp_rate = |qp| old.map(|_| per_second(qp_counts(qp), old_counts(qp)));
            let qp_rates: Vec<Rates> = device.qps.iter().map(qp_rate).collect();
            let mut rates: Rates =
                old.map(|old| per_second(device_counts(&device), device_counts(&old.device)));
            if let Some([.., retries, _]) = &mut rates {
                *retries =
                    qp_rates.iter().flatten().fold(0.0, |sum, [.., retries, _]| sum + retries);
            }
            let (name, state) = (process.name.clone(), process.state);
            rows.push(DeviceRow { key, name, state, device, rates, qp_rates });
        }
    }
    rows
}

/// Samples on a thread, since a silent process takes seconds and keys must work meanwhile.
fn sample(
    source: Source,
    interval: Duration,
) -> Receiver<Result<(Vec<Process>, Instant), Failure>> {
    let (sender, samples) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        let mut stopped: Vec<Process> = Vec::new();
        loop {
            let now = Instant::now();
            let sample = source.gather().map(|mut processes| {
                // After some thousand requests, a stopped process's socket takes no more.
                stopped.retain(|old| {
                    old.host.is_none()
                        && processes.iter().all(|it| it.pid != old.pid)
                        && old.pid.is_some_and(is_stopped)
                });
                processes.append(&mut stopped);
                stopped.extend(
                    processes.iter().filter(|it| it.state == ProcessState::Stopped).cloned(),
                );
                (processes, now)
            });
            if sender.send(sample).is_err() {
                return;
            }
            std::thread::sleep(interval);
        }
    });
    samples
}

/// The cell for the rate at `index` of the [`Counts`].
fn rate(rates: Rates, index: usize, unit: &str) -> String {
    or_dash(rates.map(|rates| scaled(rates[index], unit)))
}

fn bytes(rates: Rates) -> f64 {
    rates.map_or(0.0, |[sent, received, ..]| sent + received)
}

/// Draws the headings, and the rows around `selected` in their `styles`.
fn draw_table(frame: &mut Frame, area: Rect, table: &Table, styles: &[Style], selected: usize) {
    let mut lines = table
        .lines_within(usize::from(area.width).saturating_sub(1))
        .map(|line| Line::from(format!(" {line:0$}", area.width.into())));
    let headings = lines.next().map(|line| line.bold().cyan());
    let hidden = (selected + 2).saturating_sub(area.height.into());
    let rows = lines.zip(styles).map(|(line, &style)| line.style(style)).skip(hidden);
    let shown: Vec<_> = headings.into_iter().chain(rows).take(area.height.into()).collect();
    frame.render_widget(Paragraph::new(shown), area);
}

fn colour_if(condition: bool, colour: Color) -> Style {
    if condition { Style::new().fg(colour) } else { Style::new() }
}

fn draw_processes(frame: &mut Frame, area: Rect, rows: &[DeviceRow], selected: usize) {
    let columns: &[Column<DeviceRow>] = &[
        ("HOST", |row| or_dash(row.key.host.as_ref())),
        (">PID", |row| or_dash(row.key.pid)),
        ("NAME", |row| row.name.clone()),
        ("STATE", |row| row.state.name().into()),
        ("DEVICE", |row| or_dash(row.key.device.as_ref())),
        (">QPS", |row| or_dash(row.key.device.as_ref().map(|_| row.device.qp_count))),
        (">      SENT", |row| rate(row.rates, 0, "B/s")),
        (">  RECEIVED", |row| rate(row.rates, 1, "B/s")),
        (">MSG/S", |row| rate(row.rates, 2, "")),
        (">RETRY/S", |row| rate(row.rates, 3, "")),
        (">DROP/S", |row| rate(row.rates, 4, "")),
        ("FABRIC", |row| row.key.fabric.clone()),
    ];
    let columns = &columns[usize::from(rows.iter().all(|row| row.key.host.is_none()))..];
    let style = |(index, row): (usize, &DeviceRow)| {
        let style = colour_if(row.state != ProcessState::Running, Color::Yellow);
        if index == selected { style.reversed() } else { style }
    };
    let styles: Vec<_> = rows.iter().enumerate().map(style).collect();
    draw_table(frame, area, &Table::of(rows, columns), &styles, selected);
}

/// The busiest QPs first, after those that have failed.
fn draw_qps(frame: &mut Frame, area: Rect, row: &DeviceRow) {
    let mut qps: Vec<_> = row.device.qps.iter().zip(row.qp_rates.iter().copied()).collect();
    let has_failed = |qp: &QpStatus| qp.last_error.is_some() && qp.state == "ERR";
    qps.sort_by(|a, b| {
        has_failed(b.0).cmp(&has_failed(a.0)).then(bytes(b.1).total_cmp(&bytes(a.1)))
    });
    qps.truncate(area.height.into());
    let columns: &[Column<(&QpStatus, Rates)>] = &[
        ("QP", |(qp, _)| qpn(qp.number)),
        ("TYPE", |(qp, _)| qp.kind.to_string()),
        ("STATE", |(qp, _)| qp.state.to_string()),
        ("ROUTE", |(qp, _)| or_dash(qp.route.as_ref())),
        (">      SENT", |&(_, rates)| rate(rates, 0, "B/s")),
        (">  RECEIVED", |&(_, rates)| rate(rates, 1, "B/s")),
        (">     SQ", |(qp, _)| fill(Some(qp.send_queue))),
        (">     RQ", |(qp, _)| fill(qp.receive_queue)),
        (">RETRY/S", |&(_, rates)| rate(rates, 3, "")),
        ("PEER", |(qp, _)| peer(qp)),
        ("PATH", |(qp, _)| or_dash(qp.migration.as_ref())),
    ];
    let styles: Vec<_> = qps.iter().map(|(qp, _)| colour_if(has_failed(qp), Color::Red)).collect();
    let error = qps.iter().find_map(|(qp, _)| last_error(qp));
    let notes: Vec<_> =
        drops(&row.device).into_iter().chain(error).map(|it| Line::from(printable(&it))).collect();
    // Wrapping at words may take one line more.
    let height: usize =
        notes.iter().map(|note| (note.width() * 9 / 8).div_ceil(area.width.max(1).into())).sum();

    let title = format!(" QPs of {} ({}) ", or_dash(row.key.pid), printable(&row.name));
    let block = Block::new().borders(Borders::TOP).title(title.bold());
    let [list, below] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(height.min(5) as u16)])
            .areas(block.inner(area));
    frame.render_widget(block, area);
    draw_table(frame, list, &Table::of(&qps, columns), &styles, 0);
    frame.render_widget(Paragraph::new(notes).wrap(Wrap { trim: true }).yellow(), below);
}

fn draw(frame: &mut Frame, rows: &[DeviceRow], selected: usize) {
    let wanted = (rows.len() as u16 + 2).min(frame.area().height / 2);
    let heights = [
        Constraint::Length(2),
        Constraint::Length(wanted),
        Constraint::Fill(1),
        Constraint::Length(1),
    ];
    let [top, processes, qps, keys] = Layout::vertical(heights).areas(frame.area());
    let sent = rows.iter().filter_map(|row| row.rates).fold(0.0, |sum, [sent, ..]| sum + sent);
    let qp_count: u32 = rows.iter().map(|row| row.device.qp_count).sum();
    let summary = format!("   QPs: {qp_count}   sent: {}", scaled(sent, "B/s"));
    frame.render_widget(Line::from(vec![" softverbs top".bold(), summary.into()]), top);
    frame.render_widget(Line::from(" Up, Down: choose a process   q: quit").dim(), keys);
    match rows.get(selected) {
        Some(row) => {
            draw_processes(frame, processes, rows, selected);
            draw_qps(frame, qps, row);
        }
        None => frame.render_widget(Line::from(format!(" {NO_PROCESSES}")), processes),
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    source: Source,
    interval: Duration,
    is_interrupted: &AtomicBool,
) -> Result<(), Failure> {
    let samples = sample(source, interval);
    let (mut shown, mut taken, mut selected) = (Vec::<DeviceRow>::new(), None, 0);
    while !is_interrupted.load(Relaxed) {
        if let Ok(sample) = samples.try_recv() {
            let (processes, now) = sample?;
            let seconds =
                taken.replace(now).map_or(1.0, |before: Instant| (now - before).as_secs_f64());
            let new = rows(processes, &shown, seconds);
            // The choice follows its process, also when that stops and so has no device.
            let chosen = shown.get(selected).map(|row| &row.key);
            let same = new.iter().position(|row| Some(&row.key) == chosen);
            let is_same_process = |row: &DeviceRow| {
                chosen.is_some_and(|key| (&key.host, key.pid) == (&row.key.host, row.key.pid))
            };
            let same_pid = || new.iter().position(is_same_process);
            (selected, shown) = (same.or_else(same_pid).unwrap_or(selected), new);
        } else if !event::poll(POLL_INTERVAL)? {
            continue;
        } else if let Event::Key(key) = event::read()? {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Up | KeyCode::Char('k') => selected = selected.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => selected += 1,
                _ => {}
            }
        }
        selected = selected.min(shown.len().saturating_sub(1));
        terminal.draw(|frame| draw(frame, &shown, selected))?;
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let source = options.filter.source()?;
    if !io::stdout().is_terminal() {
        return Err(Failure::new(
            "top needs a terminal; scripts can use `softverbs status --json`",
        ));
    }
    // The signals only end the loop, so that the terminal is restored.
    let is_interrupted = Arc::default();
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
    }
    let outcome = ratatui::try_init()
        .map_err(Failure::from)
        .and_then(|mut terminal| watch(&mut terminal, source, options.interval, &is_interrupted));
    ratatui::restore();
    outcome
}
