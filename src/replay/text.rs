//! A report, for people.

use std::fmt::{self, Display, Formatter};

use indicatif::HumanCount as Count;

use super::report::{Chart, Example, Networks, PolicyReport, Report};

const CHART_ROWS: u64 = 4;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} requests", Count(self.requests))?;
        if let (Some(from), Some(to)) = (&self.from, &self.to) {
            write!(f, " from {from} to {to}")?;
        }
        write!(f, "\n{} admitted, {} refused", Count(self.admitted), share(self.refused, self.requests))?;
        if self.delayed > 0 {
            write!(f, "; {} of the admitted were held for a slot", Count(self.delayed))?;
        }
        writeln!(f)?;
        left_out(f, self.unreadable, "unreadable", self.first_unreadable.as_ref())?;
        left_out(f, self.out_of_order, "out of order", self.first_out_of_order.as_ref())?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        if let Some(Networks { estimated, busiest }) = &self.networks {
            let title = if *estimated { "busiest networks (at least)" } else { "busiest networks" };
            let rows = busiest
                .iter()
                .map(|it| vec![it.network.clone(), share(it.requests, self.requests), share(it.refused, it.requests)]);
            table(f, [title, "requests", "refused"].map(String::from).into(), rows)?;
        }
        self.policies.iter().try_for_each(|policy| write!(f, "\n{policy}"))
    }
}

fn left_out(f: &mut Formatter<'_>, count: u64, why: &str, first: Option<&Example>) -> fmt::Result {
    let Some(Example { file, line, problem, text }) = first else { return Ok(()) };
    let lines = if count == 1 { "line" } else { "lines" };
    let file = file.escape_debug();
    writeln!(f, "warning: {} {lines} left out as {why}. The first, {file}:{line}, {problem}:\n  {text}", Count(count))
}

impl Display for PolicyReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "policy {}: {} by {}{}",
            self.name,
            self.limit,
            self.key,
            if self.shadow { " (shadow)" } else { "" }
        )?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "  warning: it {warning}"))?;
        if self.requests == 0 {
            return writeln!(f, "  no request matched");
        }
        let refused = if self.shadow { "would be refused" } else { "refused" };
        write!(f, "  {} admitted, {} {refused}", Count(self.admitted), share(self.refused, self.requests))?;
        match self.requests - self.admitted - self.refused {
            0 => writeln!(f)?,
            others => writeln!(f, ", {} refused by other policies", Count(others))?,
        }
        let noun = if self.clients == 1 { "client" } else { "clients" };
        let about = if self.estimated { "about " } else { "" };
        let clients = Count(self.clients);
        let hit = share(self.clients_refused, self.clients);
        writeln!(f, "  {about}{clients} {noun}, of which {hit} {refused} at least once")?;

        let number = |number: u64| Count(number).to_string();
        let peaks = self.peaks.iter().map(|peaks| {
            let first = [format!("in any {}", peaks.window), peaks.limit.map_or("-".into(), number)];
            first.into_iter().chain([peaks.p50, peaks.p99, peaks.p999, peaks.max].map(number)).collect()
        });
        table(f, ["peak per client", "limit", "p50", "p99", "p99.9", "max"].map(String::from).into(), peaks)?;

        let header = ["hit hardest", "requests", "refused"].map(String::from).into_iter();
        let header = header.chain(self.peaks.iter().map(|peaks| format!("peak/{}", peaks.window)));
        let hits = self.hardest_hit.iter().map(|hit| {
            let first = [hit.client.clone(), Count(hit.requests).to_string(), Count(hit.refused).to_string()];
            first.into_iter().chain(hit.peaks.iter().copied().map(number)).collect()
        });
        table(f, header.collect(), hits)?;
        self.refusals.fmt(f)
    }
}

impl Display for Chart {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(&highest) = self.counts.iter().max().filter(|&&highest| highest > 0) else { return Ok(()) };
        writeln!(f, "\n  refusals per {}, from {}", self.step, self.from)?;
        let scale = Count(highest).to_string();
        for row in (0..CHART_ROWS).rev() {
            // Rounded up, so that one refusal shows.
            let height = |count: &u64| (count * CHART_ROWS * 8).div_ceil(highest).saturating_sub(row * 8).min(8);
            let bars: String = self.counts.iter().map(|count| EIGHTHS[height(count) as usize]).collect();
            let label = if row + 1 == CHART_ROWS { &scale } else { "" };
            writeln!(f, "  {label:>width$} │{}", bars.trim_end(), width = scale.len())?;
        }
        writeln!(f, "  {:>width$} └{}", 0, "─".repeat(self.counts.len()), width = scale.len())
    }
}

fn share(part: u64, whole: u64) -> String {
    match part as f64 * 100.0 / whole as f64 {
        _ if part == 0 => "0".into(),
        ..0.05 => format!("{} (under 0.1%)", Count(part)),
        percent => format!("{} ({percent:.1}%)", Count(part)),
    }
}

/// The first column is set left, and the others right. A table without rows is left out.
fn table(f: &mut Formatter<'_>, header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> fmt::Result {
    let rows: Vec<Vec<String>> = [header].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        write!(f, "\n  {:<1$}", row[0], width(0))?;
        (1..row.len()).try_for_each(|column| write!(f, "{:>1$}", row[column], width(column) + 3))?;
    }
    writeln!(f)
}
