//! Which hosts a command concerns, and how it asks them all.
//!
//! A host's processes can be reached only from that host. So the command runs this program on each, with
//! its question as an argument.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde::de::DeserializeOwned;
use softverbs_cluster::{Cluster, Error, Host, Outcome, Session};

use crate::failure::Failure;

#[derive(Args)]
pub struct ClusterChoice {
    /// Act on the cluster with this name, from outside it
    #[arg(long, global = true, value_name = "NAME", env = "SOFTVERBS_CLUSTER")]
    cluster: Option<String>,
}

impl ClusterChoice {
    /// The cluster that is named, or else the one that this process is in.
    pub fn find(&self) -> Result<Option<Cluster>, Failure> {
        find_cluster(self.cluster.as_deref().map(str::trim).filter(|name| !name.is_empty()))
    }

    pub fn require(&self) -> Result<Cluster, Failure> {
        self.find()?.ok_or_else(outside_cluster)
    }
}

pub fn find_cluster(name: Option<&str>) -> Result<Option<Cluster>, Failure> {
    match (Cluster::current()?, name) {
        (Some(current), Some(name)) if current.name() != Some(name) => {
            Err(Failure::new(format!("the cluster {name:?} cannot be reached from within another")))
        }
        (None, Some(name)) => Ok(Some(Cluster::named(name)?)),
        (current, _) => Ok(current),
    }
}

fn outside_cluster() -> Failure {
    Failure::new("this is not a host of a cluster; name one with --cluster NAME")
}

#[derive(Args)]
pub struct HostChoice {
    #[command(flatten)]
    cluster: ClusterChoice,
    /// Act only on this host of the cluster [default: all]
    #[arg(long, global = true, value_name = "HOST")]
    host: Option<String>,
}

impl HostChoice {
    pub fn names_host(&self) -> bool {
        self.host.is_some()
    }

    pub fn scope(&self) -> Result<Scope, Failure> {
        match (self.cluster.find()?, &self.host) {
            (None, None) => Ok(Scope::Here),
            (None, Some(_)) => Err(outside_cluster()),
            (Some(cluster), None) => Ok(Scope::all_of(cluster)),
            (Some(cluster), Some(name)) => match cluster.layout().host(name)? {
                host if cluster.is_on(host) => Ok(Scope::Hosts(cluster, vec![host])),
                host => Err(Error::Off(host).into()),
            },
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Topic {
    Status,
    Control,
    ReadPorts,
    WriteLines,
}

/// What a command wants of one host.
pub trait Question: Serialize + DeserializeOwned {
    const TOPIC: Topic;
    type Answer: Serialize + DeserializeOwned;

    fn answer(self) -> Result<Vec<Self::Answer>, Failure>;
}

/// Answers, each with the name of its host if it has come from a cluster.
type Answers<Q> = Vec<(Option<String>, <Q as Question>::Answer)>;

pub enum Scope {
    /// This network namespace, outside any cluster.
    Here,
    Hosts(Cluster, Vec<Host>),
}

impl Scope {
    pub fn all_of(cluster: Cluster) -> Self {
        let hosts = cluster.layout().hosts().collect();
        Self::Hosts(cluster, hosts)
    }

    /// Whether it is a cluster that this process is outside of.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Hosts(cluster, _) if cluster.own_host().is_none())
    }

    /// A host that is off gives no answers.
    pub fn ask<Q: Question>(&self, question: Q) -> Result<Answers<Q>, Failure> {
        let Self::Hosts(cluster, hosts) = self else {
            return Ok(question.answer()?.into_iter().map(|answer| (None, answer)).collect());
        };
        let topic = Q::TOPIC.to_possible_value().expect("no topic is skipped");
        let question = serde_json::to_string(&question)?;
        let command = ["softverbs", "answer", topic.get_name(), &question].map(Into::into);
        let mut asked = Vec::new();
        for &host in hosts {
            let session = Session::Own { on_hangup: libc::SIGKILL };
            let spec = cluster.job(host, command.to_vec(), session).on_its_own();
            let (reader, writer) = io::pipe()?;
            match cluster.spawn(
                host,
                &spec,
                [io::stdin().as_fd(), writer.as_fd(), io::stderr().as_fd()],
            ) {
                Err(Error::Off(_)) => {}
                job => asked.push((host, job?, reader)),
            }
        }
        let mut all = Vec::new();
        for (host, job, mut reader) in asked {
            let mut json = Vec::new();
            reader.read_to_end(&mut json)?;
            if job.wait() != Outcome::Lost(host) {
                let answers: Result<Vec<_>, String> = serde_json::from_slice(&json)?;
                let answers = answers.map_err(|why| Failure::new(format!("{host}: {why}")))?;
                all.extend(answers.into_iter().map(|answer| (Some(host.to_string()), answer)));
            }
        }
        Ok(all)
    }
}

/// The host's end of [`Scope::ask`].
pub fn answer<Q: Question>(question: &str) -> Result<(), Failure> {
    let answers = serde_json::from_str::<Q>(question)?.answer().map_err(|failure| failure.message);
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&answers)?)?)
}
