//! A cluster: a connection to each node, and a map of which node holds which keys.
//!
//! A cluster hashes each key to one of 16,384 *slots*, and each slot has one master. A *survey* asks
//! the nodes for that map, and takes the first answer. It starts from the *seeds*, which are the
//! nodes whose URLs the user gave. A failed or redirected call starts a new survey.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, RedisResult, Value};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::background::Background;
use super::message::{Deadline, Message, failure};
use super::node::{Node, REST};
use super::slots::{NodeAddress, SlotRange, read_ranges, slot_of};
use crate::error::SetupError;
use crate::sync::lock;

/// The least time between two surveys, once one has succeeded.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// A survey asks this many nodes at once, and as many more after each pause with no answer.
const SURVEY_WIDTH: usize = 3;
const SURVEY_PAUSE: Duration = Duration::from_millis(100);
/// How often a call that is still waiting checks whether its slot has a new master.
const MASTER_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Enough to follow a slot that has moved, and is moving again.
const MAX_REDIRECTIONS: usize = 4;

pub(in crate::redis) struct Cluster {
    /// The login and TLS settings for every node, with the first seed's address.
    template: ConnectionInfo,
    seeds: Vec<NodeAddress>,
    topology: Mutex<Topology>,
}

/// What is known of the cluster.
#[derive(Default)]
struct Topology {
    /// Each range of slots with its master, in order of the slots. Empty until a survey succeeds.
    masters: Vec<(RangeInclusive<u16>, Arc<ClusterMember>)>,
    members: BTreeMap<NodeAddress, Arc<ClusterMember>>,
    last_survey: Option<Arc<Background<()>>>,
    /// Each survey starts one node further on, so that a node with an old view is not always first.
    surveys: usize,
}

/// A node of the cluster: a seed, a master or a replica.
struct ClusterMember {
    address: NodeAddress,
    node: Node,
}

impl Cluster {
    pub(super) fn new(seeds: Vec<ConnectionInfo>) -> Result<Self, SetupError> {
        let unusable = |why| SetupError::new(format!("cannot use the cluster's URLs: {why}"));
        let template = seeds.first().ok_or_else(|| unusable("there is none"))?.clone();
        let login = |info: &ConnectionInfo| {
            let settings = info.redis_settings();
            [settings.username(), settings.password()].map(|part| part.map(String::from))
        };
        if seeds.iter().any(|seed| login(seed) != login(&template)) {
            return Err(unusable("they differ in their user or password"));
        }
        let addresses = seeds.iter().map(|seed| match seed.addr().clone() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Ok(NodeAddress { host, port })
            }
            _ => Err(unusable("each needs a host and a port")),
        });
        let seeds = addresses.collect::<Result<_, _>>()?;
        let cluster = Self { template, seeds, topology: Mutex::default() };
        cluster.adopt(&[]);
        Ok(cluster)
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        name: &str,
        message: Message<'_>,
    ) -> RedisResult<Value> {
        let (slot, deadline) = (slot_of(name), message.deadline);
        if self.master_of(slot).is_none() {
            self.survey(deadline).wait(deadline).await?;
        }
        let master = self.master_of(slot).ok_or_else(|| failure("no node holds the key's slot"))?;
        let (mut member, mut is_asking) = (master, false);
        for _ in 0..=MAX_REDIRECTIONS {
            let error = match self.send_to(&member, slot, message, is_asking).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(error)) => error,
                Err(successor) => {
                    (member, is_asking) = (successor, false);
                    continue;
                }
            };
            // An error with no code is a failed connection. Each of these hints at a new master.
            if matches!(error.code(), None | Some("MOVED" | "CLUSTERDOWN" | "READONLY")) {
                self.survey(deadline);
            }
            let target = error.redirect_node().map(|(target, _slot)| target);
            let Some(target) =
                target.and_then(|text| NodeAddress::redirected_by(&member.address, text))
            else {
                return Err(error);
            };
            member = self.member(&mut lock(&self.topology).members, &target);
            is_asking = error.code() == Some("ASK");
        }
        Err(failure("the cluster keeps redirecting the call"))
    }

    /// The member's reply, or else the master that took over the slot while the call was waiting.
    async fn send_to(
        self: &Arc<Self>,
        member: &ClusterMember,
        slot: u16,
        message: Message<'_>,
        is_asking: bool,
    ) -> Result<RedisResult<Value>, Arc<ClusterMember>> {
        let master_before = self.master_of(slot);
        let mut reply = pin!(member.node.send(message, is_asking));
        loop {
            if let Ok(reply) = timeout(MASTER_CHECK_INTERVAL, &mut reply).await {
                return Ok(reply);
            }
            self.survey(message.deadline);
            if let Some(master) = self.master_of(slot)
                && message.may_repeat
                && master.address != member.address
                && master_before.as_ref().is_none_or(|before| before.address != master.address)
            {
                return Err(master);
            }
        }
    }

    fn master_of(&self, slot: u16) -> Option<Arc<ClusterMember>> {
        let masters = &lock(&self.topology).masters;
        let (slots, master) =
            masters.get(masters.partition_point(|(slots, _)| *slots.end() < slot))?;
        slots.contains(&slot).then(|| Arc::clone(master))
    }

    /// The survey that is under way or recent, or else a new one. A call waits for a survey only
    /// if the call's slot has no known master.
    fn survey(self: &Arc<Self>, deadline: Deadline) -> Arc<Background<()>> {
        let mut topology = lock(&self.topology);
        let interval = if topology.masters.is_empty() { REST } else { SURVEY_INTERVAL };
        if let Some(last) = &topology.last_survey
            && (!last.has_ended() || last.started.elapsed() < interval)
        {
            return Arc::clone(last);
        }
        let mut members: Vec<_> = topology.members.values().cloned().collect();
        members.rotate_left(topology.surveys % topology.members.len());
        let cluster = Arc::downgrade(self);
        let survey = Background::spawn(async move {
            let ranges = ask_for_ranges(members, deadline.background_span()).await?;
            if let Some(cluster) = cluster.upgrade() {
                cluster.adopt(&ranges);
            }
            Ok(())
        });
        topology.surveys += 1;
        Arc::clone(topology.last_survey.insert(survey))
    }

    /// Takes `ranges` as the new map.
    /// Keeps the connections of the seeds and of the nodes in `ranges`, and closes any other.
    fn adopt(&self, ranges: &[SlotRange]) {
        let topology = &mut *lock(&self.topology);
        let mut known = std::mem::take(&mut topology.members);
        let nodes = ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.master]));
        topology.members = (self.seeds.iter().chain(nodes))
            .map(|address| (address.clone(), self.member(&mut known, address)))
            .collect();
        topology.masters = (ranges.iter())
            .map(|range| (range.slots.clone(), self.member(&mut known, &range.master)))
            .collect();
        topology.masters.sort_by_key(|(slots, _)| *slots.end());
    }

    /// The member at `address`, which is added to `known` if it is new.
    fn member(
        &self,
        known: &mut BTreeMap<NodeAddress, Arc<ClusterMember>>,
        address: &NodeAddress,
    ) -> Arc<ClusterMember> {
        let member = known.entry(address.clone()).or_insert_with(|| {
            let mut addr = self.template.addr().clone();
            if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
                &mut addr
            {
                (*host, *port) = (address.host.clone(), address.port);
            }
            let node = Node::at(self.template.clone().set_addr(addr));
            Arc::new(ClusterMember { address: address.clone(), node })
        });
        Arc::clone(member)
    }
}

/// The first answer that any of `members` gives.
async fn ask_for_ranges(
    members: Vec<Arc<ClusterMember>>,
    span: Duration,
) -> RedisResult<Vec<SlotRange>> {
    let mut answers = JoinSet::new();
    for (index, member) in members.into_iter().enumerate() {
        answers.spawn(async move {
            if index >= SURVEY_WIDTH {
                sleep(SURVEY_PAUSE * (index / SURVEY_WIDTH) as u32).await;
            }
            let mut command = redis::cmd("CLUSTER");
            command.arg("SLOTS");
            let message =
                Message { command: &command, may_repeat: true, deadline: Deadline::from_now(span) };
            read_ranges(&member.address, member.node.send(message, false).await?)
        });
    }
    let mut last_error = failure("no node answered");
    while let Some(Ok(answer)) = answers.join_next().await {
        match answer {
            Ok(ranges) => return Ok(ranges),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
