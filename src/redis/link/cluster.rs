//! A cluster: its nodes, and a map of which node holds which keys.
//!
//! A cluster hashes each key to one of 16,384 *slots*, and each slot has one master. A *survey* asks
//! the nodes for that map, and takes the first answer. It starts from the *seeds*, which are the
//! nodes that the user named. A call that fails, is redirected or waits long asks for a new survey.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{Cmd, RedisError, RedisResult, Value};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::deadline::{Deadline, failure};
use super::keeper::{Keeper, Kept};
use super::node::Node;
use super::slots::{Address, SlotRange, read_ranges, slot_of};
use crate::sync::lock;

/// The least time between two surveys, and the time after which a call that still waits asks for one.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// A survey asks this many nodes at once, and as many more after each pause with no answer.
const SURVEY_WIDTH: usize = 3;
const SURVEY_PAUSE: Duration = Duration::from_millis(100);
/// Enough to follow a slot that has moved, and is moving again.
const MAX_REDIRECTIONS: usize = 4;

pub(in crate::redis) struct Cluster(Keeper<Map>);

/// The nodes, which all runtimes share.
struct Members {
    seeds: Vec<Address>,
    make_node: Box<dyn Fn(Address) -> Node + Send + Sync>,
    nodes: Mutex<BTreeMap<Address, Arc<Node>>>,
}

struct Map {
    members: Arc<Members>,
    /// In order of the slots.
    ranges: Mutex<Arc<[SlotRange]>>,
    doubted: Notify,
}

impl Cluster {
    /// There must be a seed.
    pub(super) fn new(
        seeds: Vec<Address>,
        make_node: impl Fn(Address) -> Node + Send + Sync + 'static,
    ) -> Self {
        let members = Members { seeds, make_node: Box::new(make_node), nodes: Mutex::default() };
        let members = Arc::new(members);
        Self(Keeper::new(move |span, _| {
            let members = Arc::clone(&members);
            Box::pin(async move {
                let ranges = Mutex::new(members.survey(span, 0).await?);
                Ok(Map { members, ranges, doubted: Notify::new() })
            })
        }))
    }

    pub(super) async fn send(
        &self,
        name: &str,
        command: &Cmd,
        deadline: Deadline,
    ) -> RedisResult<Value> {
        let (map, slot) = (self.0.get(deadline).await?, slot_of(name));
        let ranges = Arc::clone(&lock(&map.ranges));
        // If the map has a gap at the slot, a neighbour redirects the call, or says that nobody serves it.
        let index = ranges.partition_point(|range| range.last_slot < slot).min(ranges.len() - 1);
        let (mut address, mut is_asking) = (ranges[index].nodes[0].clone(), false);
        for _ in 0..=MAX_REDIRECTIONS {
            let node = map.members.node(&address);
            let mut reply = pin!(node.send(command, is_asking, deadline));
            let error = loop {
                match Deadline::from_now(SURVEY_INTERVAL).limit(&mut reply).await {
                    Some(Err(error)) if error.code() != Some("NOSCRIPT") => break error,
                    Some(reply) => return reply,
                    None => map.doubted.notify_one(),
                }
            };
            map.doubted.notify_one();
            let target = error.redirect_node().and_then(|(text, _slot)| Address::read(text));
            is_asking = error.code() == Some("ASK");
            address = target.ok_or(error)?.told_by(&address);
        }
        Err(failure("the cluster keeps redirecting the call"))
    }
}

impl Kept for Map {
    async fn tend(&self, span: Duration) -> RedisError {
        let mut surveys = 0;
        loop {
            self.doubted.notified().await;
            surveys += 1;
            if let Ok(ranges) = self.members.survey(span, surveys).await {
                *lock(&self.ranges) = ranges;
            }
            sleep(SURVEY_INTERVAL).await;
        }
    }
}

impl Members {
    fn node(&self, address: &Address) -> Arc<Node> {
        let mut nodes = lock(&self.nodes);
        let entry = nodes.entry(address.clone());
        Arc::clone(entry.or_insert_with(|| Arc::new((self.make_node)(address.clone()))))
    }

    /// The first answer that any node gives. Nodes that it does not list are forgotten, but for the seeds.
    ///
    /// Each survey starts one node further on, so that a node with an old view is not always first.
    async fn survey(&self, span: Duration, number: usize) -> RedisResult<Arc<[SlotRange]>> {
        self.seeds.iter().for_each(|seed| _ = self.node(seed));
        let (mut nodes, mut answers) = (Vec::from_iter(lock(&self.nodes).clone()), JoinSet::new());
        let first = number % nodes.len();
        nodes.rotate_left(first);
        for (index, (address, node)) in nodes.into_iter().enumerate() {
            answers.spawn(async move {
                sleep(SURVEY_PAUSE * (index / SURVEY_WIDTH) as u32).await;
                let deadline = Deadline::from_now(span);
                let reply = node.send(redis::cmd("CLUSTER").arg("SLOTS"), false, deadline).await?;
                read_ranges(&address, &reply).ok_or_else(|| failure("the node knows no slots"))
            });
        }
        let mut answer = Err(failure("no node answered"));
        while answer.is_err()
            && let Some(Ok(next)) = answers.join_next().await
        {
            answer = next;
        }
        let ranges = answer?;
        let listed = ranges.iter().flat_map(|range| &range.nodes).chain(&self.seeds);
        let nodes = listed.map(|address| (address.clone(), self.node(address))).collect();
        *lock(&self.nodes) = nodes;
        Ok(ranges.into())
    }
}
