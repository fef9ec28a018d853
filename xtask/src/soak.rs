//! `cargo xtask soak`: the long form of the lab's soak tests.

use anyhow::Result;

use crate::cargo::build_release;

#[derive(clap::Args)]
pub struct Args {
    /// The TCP connections to hold throughout.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=50_000))]
    connections: u32,
    /// How often an agent is killed. The API server restarts at every tenth.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    kills: u32,
    /// Picks the moments, the nodes and the endpoints.
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// The path that the connections take.
    #[arg(long, value_enum, default_value_t = Path::Direct)]
    path: Path,
    /// How often each hostile neighbour does its worst, in the second part.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Path {
    Direct,
    Netfilter,
    /// Firewalls come and go, and agents start with each `netfilter` setting.
    Changing,
}

pub fn run(args: &Args) -> Result<()> {
    // Its waits are timed, so it runs the agent as it ships.
    let agent = build_release()?;
    let settings = [
        ("CONNECTIONS", args.connections),
        ("KILLS", args.kills),
        ("SEED", args.seed),
        ("ROUNDS", args.rounds),
        ("LONGEST_WAIT_MS", 250),
    ];
    let mut variables = Vec::from(settings.map(|(name, value)| (format!("FAIRLEAD_SOAK_{name}"), value.to_string())));
    variables.push(("FAIRLEAD_BIN".into(), agent.to_string_lossy().into_owned()));
    let test = match args.path {
        Path::Direct => "churn_on_the_direct_path",
        Path::Netfilter => "churn_through_netfilter",
        Path::Changing => "churn_while_the_path_changes",
    };
    crate::test::run_with(
        &["--test", "lab", "--", "--test-threads=1", test, "hostile_neighbours"].map(Into::into),
        &variables,
    )
}
