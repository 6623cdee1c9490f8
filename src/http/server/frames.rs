//! Follows an HTTP/2 client's frames, for the memory that h2 holds and hyper does not show.
//!
//! h2 keeps an unfinished header block decoded, which compression makes far larger than the bytes
//! received. It also queues each DATA frame, however small, and never shrinks that queue.

const OPEN_HEADER_BLOCK_BYTES: usize = 96 * 1024;
const QUEUED_FRAME_BYTES: usize = 256;
const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const DATA: u8 = 0x0;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

pub struct FrameScanner {
    header: [u8; FRAME_HEADER_BYTES],
    header_length: usize,
    /// What is left of the current frame's payload.
    bytes_to_skip: usize,
    is_header_block_open: bool,
    /// DATA frames since the socket was last empty, which may all be queued.
    burst_frame_count: usize,
    peak_frame_count: usize,
}

impl FrameScanner {
    pub fn new() -> Self {
        Self {
            header: [0; FRAME_HEADER_BYTES],
            header_length: FRAME_HEADER_BYTES,
            bytes_to_skip: PREFACE_BYTES,
            is_header_block_open: false,
            burst_frame_count: 0,
            peak_frame_count: 0,
        }
    }

    pub fn estimate_memory(&self) -> usize {
        usize::from(self.is_header_block_open) * OPEN_HEADER_BLOCK_BYTES
            + self.peak_frame_count * QUEUED_FRAME_BYTES
    }

    pub fn end_burst(&mut self) {
        self.burst_frame_count = 0;
    }

    /// Takes all bytes that the client sends, in order.
    pub fn scan(&mut self, mut bytes: &[u8]) {
        loop {
            while self.header_length < FRAME_HEADER_BYTES {
                let Some(&byte) = bytes.split_off_first() else { return };
                self.header[self.header_length] = byte;
                self.header_length += 1;
                let [high, middle, low, ..] = self.header;
                self.bytes_to_skip = u32::from_be_bytes([0, high, middle, low]) as usize;
            }
            let Some(rest) = bytes.get(self.bytes_to_skip..) else {
                self.bytes_to_skip -= bytes.len();
                return;
            };
            match self.header {
                [_, _, _, HEADERS | CONTINUATION, flags, ..] => {
                    self.is_header_block_open = flags & END_HEADERS == 0
                }
                [_, _, _, DATA, ..] => self.burst_frame_count += 1,
                _ => {}
            }
            self.peak_frame_count = self.peak_frame_count.max(self.burst_frame_count);
            (bytes, self.header_length) = (rest, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_header_block_is_found_however_the_bytes_are_split() {
        let mut rng = fastrand::Rng::with_seed(8);
        let mut scanner = FrameScanner::new();
        scanner.scan(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        let (mut expected, mut data_frame_count) = (false, 1);
        for _ in 0..2_000 {
            let (kind, flags, length) = (rng.u8(..10), rng.u8(..), rng.u16(..600) * rng.u16(..2));
            let [middle, low] = length.to_be_bytes();
            let mut frame = vec![0, middle, low, kind, flags, 0, 0, 0, 1];
            frame.extend((0..length).map(|_| rng.u8(..)));
            let last_byte = frame.pop().unwrap();
            frame.chunks(rng.usize(1..50)).for_each(|chunk| scanner.scan(chunk));
            assert_eq!(scanner.is_header_block_open, expected);
            scanner.scan(&[last_byte]);
            if kind == HEADERS || kind == CONTINUATION {
                expected = flags & END_HEADERS == 0;
            }
            assert_eq!(scanner.is_header_block_open, expected);
            data_frame_count += usize::from(kind == DATA);
        }
        // The preface counts as one.
        assert_eq!(scanner.peak_frame_count, data_frame_count);
    }
}
