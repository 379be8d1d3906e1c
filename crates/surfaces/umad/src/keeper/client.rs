//! The keeper's end of one open device.

use std::collections::VecDeque;
use std::sync::Arc;

use rustix::io::Errno;
use softverbs_engine::Settings;
use softverbs_mad::{AgentId, Class, Layer, Mad, Output, Registration};
use softverbs_os::{self as os, Fd};

use crate::call;
use crate::failure::{Failure, Result};
use crate::user_mad::{self, *};

/// What is kept for a program that does not read.
const MAX_UNREAD_BYTES: usize = 128 << 20;

const NO_AGENT: &str = "the descriptor has no agent with this id";

pub struct Client {
    pub socket: Fd,
    /// The devices of its configuration.
    pub devices: Vec<Arc<Settings>>,
    /// The GUID and the number of the port that it has opened.
    pub port: Option<(u64, u8)>,
    /// An agent's index here is the id that the program uses.
    agents: [Option<AgentId>; MAX_AGENTS],
    /// The length of the header before each MAD. It cannot change after the first registration.
    header_len: usize,
    has_registered: bool,
    /// What its connection has had no room for.
    unread: VecDeque<Vec<u8>>,
    unread_bytes: usize,
}

impl Client {
    pub fn new(socket: Fd) -> Self {
        let (devices, port, agents, has_registered, unread, unread_bytes) = Default::default();
        Self {
            socket,
            devices,
            port,
            agents,
            header_len: OLD_HEADER_LEN,
            has_registered,
            unread,
            unread_bytes,
        }
    }

    pub fn ioctl(&mut self, layer: &mut Layer, request: u32, argument: &mut [u8]) -> Result<()> {
        match request {
            _ if argument_len(request) != Some(argument.len()) => return Err(Errno::NOTTY.into()),
            REGISTER_AGENT => self.register(layer, registration(argument), argument)?,
            REGISTER_AGENT_2 if word(argument, FLAGS) & !USER_RMPP != 0 => {
                put(argument, FLAGS, &USER_RMPP.to_ne_bytes());
                return Err(Failure::invalid("the only flag is UMAD_USER_RMPP"));
            }
            REGISTER_AGENT_2 => {
                let is_first = !self.has_registered;
                self.register(layer, registration_2(argument), argument)?;
                self.header_len = if is_first { HEADER_LEN } else { self.header_len };
            }
            UNREGISTER_AGENT => {
                let agent = self.agents.get_mut(word(argument, 0) as usize).and_then(Option::take);
                layer.unregister(agent.ok_or(Failure::invalid(NO_AGENT))?);
            }
            _ if self.has_registered => {
                return Err(Failure::invalid("an agent has been registered already"));
            }
            _ => self.header_len = HEADER_LEN,
        }
        Ok(())
    }

    fn register(
        &mut self,
        layer: &mut Layer,
        new: Registration,
        argument: &mut [u8],
    ) -> Result<()> {
        let index = self
            .agents
            .iter()
            .position(Option::is_none)
            .ok_or(Failure::new(Errno::NOMEM, "a descriptor has at most 32 agents"))?;
        self.agents[index] = Some(layer.register(new)?);
        self.has_registered = true;
        put(argument, 0, &(index as u32).to_ne_bytes());
        Ok(())
    }

    pub fn write(&self, layer: &mut Layer, bytes: &[u8]) -> Result<()> {
        let (header, message) = bytes
            .split_at_checked(self.header_len)
            .ok_or(Failure::invalid("the header is cut short"))?;
        let agent = self
            .agents
            .get(word(header, 0) as usize)
            .copied()
            .flatten()
            .ok_or(Failure::invalid(NO_AGENT))?;
        let mad = Mad::padded(message);
        if mad.class() == Class::DIRECTED
            && self.port.is_some_and(|(_, number)| !mad.may_leave_by(number))
        {
            return Err(Failure::invalid("the directed route does not begin at this port"));
        }
        let sending =
            sending(header).ok_or(Failure::invalid("the port has only the GID at index 0"))?;
        Ok(layer.send(agent, message, sending, os::now())?)
    }

    pub fn unregister_all(&self, layer: &mut Layer) {
        self.agents.iter().flatten().for_each(|&agent| layer.unregister(agent));
    }

    /// Keeps an output of its port's layer for [`Self::flush`], if that is for one of its agents.
    pub fn take(&mut self, output: &Output) {
        let index = |agent: &AgentId| self.agents.iter().position(|own| *own == Some(*agent));
        let bytes = match output {
            Output::Deliver { agent, from, message } => {
                index(agent).map(|index| user_mad::received(self.header_len, index, from, message))
            }
            Output::TimedOut { agent, context, header } => {
                index(agent).map(|_| timed_out(context.clone(), header))
            }
            Output::Transmit { .. } => None,
        };
        if let Some(bytes) = bytes.filter(|_| self.unread_bytes < MAX_UNREAD_BYTES) {
            self.unread_bytes += bytes.len();
            self.unread.push_back(bytes);
        }
    }

    pub fn flush(&mut self) {
        while let Some(bytes) = self.unread.front()
            && call::send(&self.socket, self.header_len as u8, bytes, None) != Err(Errno::AGAIN)
        {
            self.unread_bytes -= bytes.len();
            self.unread.pop_front();
        }
    }

    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }
}
