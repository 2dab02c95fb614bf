//! The keeper's socket. A runner may come, go or freeze at any time, and the keeper never waits for it.

use std::{
    io::Write,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    time::Duration,
};

use prost::Message;
use sidework_proto::keeper::{self, Spawn, order::Order, report::Report};

use crate::sys::{self, Want};

/// A runner that asked for this keeper and has not connected by then has died.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

pub struct Link {
    listener: UnixListener,
    runner: Option<UnixStream>,
    received: Vec<u8>,
    contacted: bool,
}

impl Link {
    pub fn new(listener: UnixListener) -> Link {
        Link { listener, runner: None, received: Vec::new(), contacted: false }
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    pub fn runner(&self) -> Option<BorrowedFd<'_>> {
        self.runner.as_ref().map(AsFd::as_fd)
    }

    /// The newest connection replaces any other.
    pub fn accept(&mut self) {
        if let Ok((runner, _)) = self.listener.accept() {
            self.runner = runner.set_nonblocking(true).ok().map(|()| runner);
            self.received = Vec::new();
            self.contacted = true;
        }
    }

    pub fn receive(&mut self) {
        let Some(runner) = &self.runner else { return };
        self.received.reserve(self.received.len().max(1024));
        match sys::read_into(runner.as_fd(), &mut self.received) {
            Ok(1..) | Err(nix::Error::EAGAIN) => {}
            Ok(0) | Err(_) => self.runner = None,
        }
    }

    /// Orders that a newer runner knows and this keeper does not are passed over.
    pub fn next_order(&mut self) -> Option<Order> {
        loop {
            let (length, rest) = self.received.split_first_chunk()?;
            let (frame, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
            let order = keeper::Order::decode(frame).ok().and_then(|order| order.order);
            self.received = rest.to_vec();
            if order.is_some() {
                return order;
            }
        }
    }

    /// A runner too slow to take it is dropped. It reconnects, and is given the record.
    pub fn send(&mut self, report: Report) {
        let body = keeper::Report { report: Some(report) }.encode_to_vec();
        let frame = [&(body.len() as u32).to_be_bytes(), &body[..]].concat();
        self.runner.take_if(|runner| runner.write_all(&frame).is_err());
    }

    /// Waits while idle, passing over late orders for the last command. `None` once there is no runner.
    pub fn await_spawn(&mut self) -> Option<Spawn> {
        if !self.contacted && sys::poll([Some((self.listener(), Want::Read))], Some(FIRST_CONTACT)) == [true] {
            self.accept();
        }
        loop {
            match self.next_order() {
                Some(Order::Spawn(spawn)) => return Some(spawn),
                Some(_) => {}
                None => {
                    sys::poll([Some((self.runner()?, Want::Read))], None);
                    self.receive();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_orders_arrive_whole_between_any_frames_however_they_are_cut(
            frames in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..40), any::<bool>()), 0..12),
            cut in 1..50usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let mut link = Link::new(UnixListener::bind(folder.path().join("socket")).unwrap());
            let mut runner = UnixStream::connect(folder.path().join("socket")).unwrap();
            link.accept();
            let input = |data| keeper::Order { order: Some(Order::Input(keeper::Input { data, ..Default::default() })) }.encode_to_vec();
            let bodies: Vec<_> = frames.into_iter().map(|(bytes, valid)| if valid { input(bytes) } else { bytes }).collect();
            let wire: Vec<u8> = bodies.iter().flat_map(|body| [&(body.len() as u32).to_be_bytes(), &body[..]].concat()).collect();
            let mut heard = Vec::new();
            for piece in wire.chunks(cut) {
                runner.write_all(piece).unwrap();
                link.receive();
                heard.extend(std::iter::from_fn(|| link.next_order()));
            }
            let sent: Vec<_> = bodies.iter().filter_map(|body| keeper::Order::decode(&body[..]).ok()?.order).collect();
            prop_assert_eq!((heard, link.received), (sent, Vec::new()));
        }
    }
}
