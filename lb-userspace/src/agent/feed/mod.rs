//! The source and the planner, running on their own thread and handing the agent batches of changes.

mod batch;
mod events;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::mpsc;

pub use self::batch::{Batch, NodeFacts};
use self::{events::Recorder, state::State};
use crate::{
    config::Settings,
    kube::{ApiThread, Health},
    plan::{Notice, Owner},
    source::{Roster, Source},
};

/// The agent's end of the source. Dropping it ends the source.
pub struct Feed {
    batches: mpsc::Receiver<Batch>,
    commands: mpsc::UnboundedSender<Command>,
    health: Health,
    roster: Roster,
    _thread: ApiThread,
}

enum Command {
    Reconfigure(Arc<Settings>),
    Report(Owner, Notice),
}

impl Feed {
    /// Fails if the credentials or the manifests cannot be read. An API server that is away is waited for.
    pub fn start(settings: Arc<Settings>) -> Result<Self> {
        Self::launch(settings, false)
    }

    /// As [`Self::start`], for a node whose datapath is serving an earlier agent's plan. No batch is complete until
    /// every manifest file parses, since the first complete one takes down whatever it leaves out.
    pub fn resume(settings: Arc<Settings>) -> Result<Self> {
        Self::launch(settings, true)
    }

    fn launch(settings: Arc<Settings>, resuming: bool) -> Result<Self> {
        let (thread, health) = (ApiThread::start()?, Health::default());
        let (batch_sender, batches) = mpsc::channel(1);
        let (commands, command_receiver) = mpsc::unbounded_channel();
        let (outcome_sender, outcome) = std::sync::mpsc::channel();
        let roster = Roster::default();
        let (its_health, its_roster) = (health.clone(), roster.clone());
        thread.handle().spawn(async move {
            match Worker::start(settings, resuming, &its_health, its_roster).await {
                Ok(worker) => {
                    outcome_sender.send(Ok(())).ok();
                    worker.run(batch_sender, command_receiver).await;
                }
                Err(error) => drop(outcome_sender.send(Err(error))),
            }
        });
        outcome.recv().context("the source failed to start")??;
        Ok(Self { batches, commands, health, roster, _thread: thread })
    }

    /// The next changes, as soon as there are any. Those that come while the caller is busy are merged. Cancel-safe.
    pub async fn next(&mut self) -> Batch {
        self.batches.recv().await.expect("the source runs until its feed is dropped")
    }

    /// Plans with new settings. The node's name and where objects come from stay as they were at the start.
    pub fn reconfigure(&self, settings: Arc<Settings>) {
        self.commands.send(Command::Reconfigure(settings)).ok();
    }

    /// Logs a notice and posts it as an Event, unless it was told lately. The plans' own notices need no call.
    pub fn report(&self, owner: &Owner, notice: Notice) {
        self.commands.send(Command::Report(owner.clone(), notice)).ok();
    }

    pub(crate) fn roster(&self) -> Roster {
        self.roster.clone()
    }

    pub fn health(&self) -> Health {
        self.health.clone()
    }
}

struct Worker {
    source: Source,
    state: State,
    recorder: Recorder,
}

impl Worker {
    async fn start(settings: Arc<Settings>, resuming: bool, health: &Health, roster: Roster) -> Result<Self> {
        let mut state = State::new(settings.clone());
        let source = Source::start(&settings, resuming, health, roster, &mut state).await?;
        Ok(Self { recorder: Recorder::start(source.client()), source, state })
    }

    async fn run(mut self, batches: mpsc::Sender<Batch>, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            tokio::select! {
                biased;
                Ok(permit) = batches.reserve(), if self.state.has_news(self.source.is_listed()) => {
                    permit.send(self.batch());
                }
                command = commands.recv() => match command {
                    Some(Command::Reconfigure(settings)) => self.reconfigure(&settings),
                    Some(Command::Report(owner, notice)) => self.recorder.report(&owner, &notice, &self.state.planner),
                    None => return,
                },
                () = self.source.advance(&mut self.state) => {}
            }
        }
    }

    fn batch(&mut self) -> Batch {
        self.source.gather(&mut self.state);
        let batch = self.state.batch(self.source.is_listed());
        self.recorder.planned(&batch.changes, &self.state.planner);
        batch
    }

    fn reconfigure(&mut self, settings: &Settings) {
        let node_name = self.state.planner.settings().node_name.clone();
        self.state.planner.reconfigure(Arc::new(Settings { node_name, ..settings.clone() }));
        self.source.follow_needs(&mut self.state);
    }
}
