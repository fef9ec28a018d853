//! Moving the flows into a table of another size or layout, while the programs use both.
//!
//! A flow's copy is made live before its original is ended, so the programs search the new table, the old one, and the
//! new one again. The original has to end: it would otherwise come back once the programs had ended the copy.

use lb_common::{
    flow::{Path, Word},
    table::Table,
};

use super::{
    flow_writer::FlowWriter,
    flows::{Flow, FlowTable},
};

/// Moves every live flow of `old` to `new`, established ones first. Returns how many found no room.
///
/// Layout 1 has no flows through netfilter or from the host, so a move back to it leaves those behind. Conntrack carries
/// the first kind on for as long as the table stays.
pub fn move_flows(old: &FlowTable, new: &FlowTable, now: u64) -> usize {
    let mut writer = FlowWriter::new(new);
    let established = old.flows(now).filter(|flow| !flow.word.state().evictable());
    let fits = |flow: &Flow| new.has_details() || !matches!(flow.traits.path(), Path::NETFILTER | Path::HOST);
    for flow in established.chain(old.flows(now)).filter(fits) {
        // An agent that died may have made the copy already.
        let made = new.find(&flow.request, now).map(|found| found.place.record());
        if let Some(id) = made.or_else(|| writer.add(&flow, now))
            && let Some(last) = end_original(old, &flow, now)
        {
            catch_up(new, id, flow.word, last);
        }
    }
    old.flows(now).count()
}

/// Returns the original's last word. Its record stays seized, since nothing opens in the old table any more.
fn end_original(old: &FlowTable, flow: &Flow, now: u64) -> Option<Word> {
    loop {
        let word = old.flow(flow.id, now).map(|latest| latest.word).filter(|word| word.same_flow(flow.word))?;
        if old.record(flow.id)?.seize(word) {
            return Some(word);
        }
    }
}

/// Carries over what happened to the original after it was read, unless the copy has news of its own.
fn catch_up(table: &FlowTable, id: u32, copied: Word, last: Word) {
    if let Some(record) = table.record(id).filter(|_| last != copied) {
        let word = Word(record.word.get());
        if word.state() == copied.state() {
            record.word.replace(word.0, word.with(last.state(), last.deadline()).0);
        }
    }
}
