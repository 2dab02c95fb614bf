//! The benchmark: the release build with default settings, over loopback TCP with the token, beside what the
//! machine can do without it. `cargo bench --bench speed [NAME…]` prints a table.

#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

mod agents;
mod commands;

use std::time::{Duration, Instant};

/// Timings of one thing.
#[derive(Default)]
pub struct Samples(Vec<Duration>);

impl Samples {
    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let result = work.await;
        self.0.push(began.elapsed());
        result
    }

    /// In milliseconds.
    pub fn percentile(&mut self, percent: usize) -> f64 {
        self.0.sort();
        self.0[(self.0.len() - 1) * percent / 100].as_secs_f64() * 1000.0
    }
}

pub fn row(measure: &str, ours: f64, floor: Option<f64>, unit: &str) {
    let figure = |value: f64| format!("{value:.*} {unit}", if value < 20.0 { 2 } else { 0 });
    let beside = floor.map_or(" | ".into(), |floor| format!("{} | {:.2}", figure(floor), ours / floor));
    println!("| {measure} | {} | {beside} |", figure(ours));
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    println!("| Measure | sidework | Floor | Ratio |\n| --- | --- | --- | --- |");
    macro_rules! run {
        ($($module:ident::$name:ident),*) => {$(
            if wanted(stringify!($name)) {
                $module::$name().await;
            }
        )*};
    }
    run!(
        commands::latency,
        commands::throughput,
        commands::cli,
        commands::stop,
        commands::output,
        commands::memory,
        agents::steps,
        agents::replay
    );
}
