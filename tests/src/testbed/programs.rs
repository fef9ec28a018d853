//! Test runs of a generation's pinned programs.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::Path,
};

use aya::programs::{ProgramFd, ProgramInfo};
use lb_common::observe::Hook;

use super::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next program, and then the stack or the device.
    Pass,
    Drop,
    /// Transmitted or redirected. The frame's source address tells by which device.
    Sent,
    /// Copies were sent in its place. They do reach the wire.
    Copied,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub frame: Vec<u8>,
}

/// What a frame's bytes do not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    /// TC: the packet stands for segments with this much payload.
    pub segment_size: u32,
    /// Only this many bytes are in the first buffer. Zero for all. Needs Linux 6.19.
    pub linear: u32,
    /// TC: the NIC has summed the packet, and the run fails unless the program keeps that sum up. Needs Linux 6.11.
    pub summed: bool,
    /// XDP: this much of the 216 bytes before the frame is taken. Needs Linux 6.8 to be more than 32.
    pub metadata: u32,
}

/// Any thread in the node's namespace can run them.
pub struct Programs([ProgramFd; 3]);

/// The `test` member of the kernel's `union bpf_attr`. aya's own test run cannot set `flags`.
#[derive(Default)]
#[repr(C)]
struct Request {
    program: u32,
    verdict: u32,
    data_sizes: [u32; 2],
    data: [u64; 2],
    repeat: u32,
    duration: u32,
    context_sizes: [u32; 2],
    context: [u64; 2],
    flags: u32,
    cpu: u32,
}

const BPF_PROG_TEST_RUN: i32 = 10;
const BPF_F_TEST_SKB_CHECKSUM_COMPLETE: u32 = 1 << 2;

/// The positions of words in `struct __sk_buff`.
const IFINDEX: usize = 10;
const DATA_END: usize = 20;
const GSO_SIZE: usize = 44;

impl Programs {
    pub(super) fn open(generation: &Path) -> Self {
        Self([Hook::Xdp, Hook::TcIngress, Hook::TcEgress].map(|hook| {
            let program = ProgramInfo::from_pin(generation.join("programs").join(hook.name()));
            program.and_then(|program| program.fd()).expect("open a pinned program")
        }))
    }

    pub fn fd(&self, hook: Hook) -> &ProgramFd {
        &self.0[hook as usize]
    }

    #[track_caller]
    pub fn run(&self, hook: Hook, device: &Device, frame: &[u8], extras: Extras) -> Outcome {
        match self.try_run(hook, device, frame, extras) {
            Ok(outcome) => outcome,
            Err(error) => panic!("the test run of {} failed ({error}) on {frame:02x?}", hook.name()),
        }
    }

    /// Fails for a frame that the kernel will not run, and with `EBADMSG` for a spoilt sum.
    pub fn try_run(&self, hook: Hook, device: &Device, frame: &[u8], extras: Extras) -> io::Result<Outcome> {
        let mut words = [0; GSO_SIZE + 1];
        let frame = &[&vec![0; extras.metadata as usize], frame].concat();
        let (context, flags) = if hook == Hook::Xdp {
            let end = if extras.linear == 0 { frame.len() as u32 } else { extras.linear };
            (words[0], words[1], words[3]) = (extras.metadata, end, device.ifindex);
            (&words[..6], 0)
        } else {
            (words[IFINDEX], words[DATA_END], words[GSO_SIZE]) = (device.ifindex, extras.linear, extras.segment_size);
            (&words[..], if extras.summed { BPF_F_TEST_SKB_CHECKSUM_COMPLETE } else { 0 })
        };
        let (code, frame) = test_run(self.fd(hook).as_fd(), frame, context, flags)?;
        let verdict = match (hook, code) {
            (Hook::Xdp, 2) | (Hook::TcIngress | Hook::TcEgress, -1) => Verdict::Pass,
            (Hook::Xdp, 1) | (Hook::TcIngress | Hook::TcEgress, 2) => Verdict::Drop,
            (Hook::Xdp, 3 | 4) | (Hook::TcIngress | Hook::TcEgress, 7) => Verdict::Sent,
            (Hook::TcIngress, 4) => Verdict::Copied,
            _ => panic!("{} returned {code}", hook.name()),
        };
        Ok(Outcome { verdict, frame: frame[extras.metadata as usize..].into() })
    }
}

fn test_run(program: BorrowedFd, frame: &[u8], context: &[u32], flags: u32) -> io::Result<(i32, Vec<u8>)> {
    let mut output = vec![0_u8; frame.len() + 512];
    let mut request = Request {
        program: program.as_raw_fd() as u32,
        data_sizes: [frame.len() as u32, output.len() as u32],
        data: [frame.as_ptr() as u64, output.as_mut_ptr() as u64],
        context_sizes: [size_of_val(context) as u32, 0],
        context: [context.as_ptr() as u64, 0],
        flags,
        ..Request::default()
    };
    // SAFETY: the request has the kernel's layout, and each of its pointers is valid for the size beside it.
    if unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut request, size_of::<Request>()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    output.truncate(request.data_sizes[1] as usize);
    Ok((request.verdict as i32, output))
}
