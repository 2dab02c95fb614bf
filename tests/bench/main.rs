//! The benchmark: the release build with default settings, over loopback TCP with the token, beside what the
//! machine can do without it and beside its peers. `cargo bench --bench speed [NAME…]` prints a table.

#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

mod agents;
mod codex;
mod commands;
mod growth;
mod memory;
mod output;
mod peers;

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

    pub async fn repeat(&mut self, rounds: usize, work: impl AsyncFn()) {
        for _ in 0..rounds {
            self.time(work()).await;
        }
    }

    /// In milliseconds.
    pub fn percentile(&mut self, percent: usize) -> f64 {
        self.0.sort();
        self.0[(self.0.len() - 1) * percent / 100].as_secs_f64() * 1000.0
    }

    pub fn median(&mut self) -> f64 {
        self.percentile(50)
    }
}

pub fn row(measure: &str, unit: &str, ours: f64, floor: Option<f64>, peers: &[(&str, f64)]) {
    let figure = |value: f64| format!("{value:.*}", if value < 20.0 { 2 } else { 0 });
    let floor = floor.map_or("|".into(), |floor| format!("{} | {:.2}", figure(floor), ours / floor));
    let peers: Vec<_> = peers.iter().map(|(name, value)| format!("{name} {}", figure(*value))).collect();
    println!("| {measure} | {} {unit} | {floor} | {} |", figure(ours), peers.join(", "));
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    sidework_serving::raise_file_limit().unwrap();
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    println!("| Measure | sidework | Floor | Ratio | Peers |\n| --- | --- | --- | --- | --- |");
    macro_rules! run {
        ($($module:ident::$name:ident),*) => {$(
            if wanted(stringify!($name)) {
                // What the last measure wrote must not be charged to this one.
                nix::unistd::sync();
                $module::$name().await;
            }
        )*};
    }
    run!(
        commands::latency,
        commands::throughput,
        commands::cli,
        commands::stop,
        commands::floods,
        output::bulk,
        output::line
    );
    run!(agents::steps, agents::replay, growth::history, growth::crowd);
    // Processes that hold keys hide their memory from their own user.
    if nix::unistd::geteuid().is_root() {
        run!(memory::memory);
    }
}
