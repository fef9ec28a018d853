//! The results: a row for each measure, with its peer, its ratio and its target.

use std::{fmt, fs};

use comfy_table::{Table, presets};
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Figure {
    pub median: f64,
    /// The range of the middle half of the samples.
    pub quartiles: [f64; 2],
    pub samples: usize,
}

pub fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

impl Figure {
    pub fn of(samples: &[f64]) -> Self {
        let at = |share| percentile(samples, share);
        Self { median: at(0.5), quartiles: [at(0.25), at(0.75)], samples: samples.len() }
    }
}

/// Three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(0.1).log10().floor()).clamp(0.0, 2.0) as usize;
    format!("{value:.decimals$}")
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&rounded(self.median))?;
        if self.samples < 3 {
            return Ok(());
        }
        write!(f, " ±{:.0}%", 50.0 * (self.quartiles[1] - self.quartiles[0]) / self.median)
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    RatioAtMost(f64),
    RatioAtLeast(f64),
    Under(f64),
}

#[derive(Serialize)]
pub struct Row {
    /// The chart that it belongs to.
    pub group: &'static str,
    pub measure: String,
    pub unit: &'static str,
    pub fairlead: Figure,
    pub peer: Option<(String, Figure)>,
    /// Fairlead's figure over the peer's: round by round where they took turns, else of the medians.
    pub ratio: Option<Figure>,
    pub target: Option<Target>,
    pub holds: Option<bool>,
    #[serde(skip)]
    samples: Vec<f64>,
}

impl Row {
    pub fn beside(&mut self, name: &str, samples: &[f64]) -> &mut Self {
        let peer = Figure::of(samples);
        let ratios: Vec<_> = if samples.len() == self.samples.len() {
            self.samples.iter().zip(samples).map(|(ours, theirs)| ours / theirs).collect()
        } else {
            vec![self.fairlead.median / peer.median]
        };
        (self.peer, self.ratio) = (Some((name.into(), peer)), Some(Figure::of(&ratios)));
        self
    }

    pub fn target(&mut self, target: Target) {
        self.target = Some(target);
        self.holds = match target {
            Target::RatioAtMost(limit) => self.ratio.map(|ratio| ratio.median <= limit),
            Target::RatioAtLeast(limit) => self.ratio.map(|ratio| ratio.median >= limit),
            Target::Under(limit) => Some(self.fairlead.median < limit),
        };
    }
}

#[derive(Default)]
pub struct Report(pub Vec<Row>);

impl Report {
    pub fn add(
        &mut self,
        group: &'static str,
        measure: impl Into<String>,
        unit: &'static str,
        samples: &[f64],
    ) -> &mut Row {
        let (measure, fairlead) = (measure.into(), Figure::of(samples));
        crate::progress(format!("{measure}: {fairlead} {unit}"));
        let (peer, ratio, target, holds) = Default::default();
        self.0.push_mut(Row { group, measure, unit, fairlead, peer, ratio, target, holds, samples: samples.into() })
    }

    /// Repeats the last row beside the binary of `--against`, than which it may be 5% worse.
    pub fn add_against(&mut self, samples: &[f64]) {
        let Row { measure, unit, samples: ours, .. } = self.0.last().expect("a row");
        let (measure, unit, ours) = (measure.clone(), *unit, ours.clone());
        let target = if unit == "ns" { Target::RatioAtMost(1.05) } else { Target::RatioAtLeast(0.95) };
        self.add("", measure, unit, &ours).beside("the other binary", samples).target(target);
    }

    pub fn json(&self) -> String {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model =
            cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.trim_start_matches([' ', '\t', ':'])));
        let machine = serde_json::json!({"cpu": model, "cpus": crate::cpus().len(), "kernel": read("/proc/sys/kernel/osrelease").trim()});
        format!("{:#}\n", serde_json::json!({"machine": machine, "rows": self.0}))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(["Measure", "Fairlead", "Beside", "Ratio", "Target"]);
        for row in &self.0 {
            let ratio = |ratio: Figure| match ratio.median {
                small if small < 0.1 => format!("1/{:.0}", 1.0 / small),
                _ => ratio.to_string(),
            };
            let target = row.target.map(|target| match target {
                Target::RatioAtMost(limit) if limit < 0.1 => format!("≤ 1/{:.0}", 1.0 / limit),
                Target::RatioAtMost(limit) => format!("≤ {limit:.2}"),
                Target::RatioAtLeast(limit) => format!("≥ {limit:.2}"),
                Target::Under(limit) => format!("< {limit} {}", row.unit),
            });
            let verdict = if row.holds == Some(false) { ", missed" } else { "" };
            table.add_row([
                row.measure.clone(),
                format!("{} {}", row.fairlead, row.unit),
                row.peer.as_ref().map(|(name, figure)| format!("{name}: {figure}")).unwrap_or_default(),
                row.ratio.map(ratio).unwrap_or_default(),
                target.filter(|_| row.holds.is_some()).unwrap_or_default() + verdict,
            ]);
        }
        table.fmt(f)
    }
}
