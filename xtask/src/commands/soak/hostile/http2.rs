//! The stalled HTTP/2 clients. Each function runs one connection.
//!
//! They write frames (RFC 9113) directly: a client library reads its socket, and in a debug build
//! it spends more processor time on a request than the service does.

use anyhow::Result;
use tokio::io::AsyncReadExt;

use super::client::{Client, CountedConnection};

const STREAM_COUNT: usize = 190;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DEFAULT_WINDOW_BYTES: u32 = 65_535;
const OPEN_WINDOW_BYTES: u32 = 1 << 30;

const FRAME_HEADERS: u8 = 0x1;
const FRAME_RST_STREAM: u8 = 0x3;
const FRAME_SETTINGS: u8 = 0x4;
const FRAME_PING: u8 = 0x6;
const FRAME_WINDOW_UPDATE: u8 = 0x8;
/// A type that is not assigned, which a server must ignore.
const FRAME_UNKNOWN: u8 = 0xff;
const FLAG_ACK: u8 = 0x1;
const FLAG_END_STREAM: u8 = 0x1;
const FLAG_END_HEADERS: u8 = 0x4;
const SETTINGS_INITIAL_WINDOW_SIZE: u16 = 0x4;

/// Reads the socket and acknowledges pings, but grants no flow-control window.
pub async fn stall_window(client: &Client, path: &str, authorization: Option<&str>) -> Result<()> {
    let mut connection = open_connection(client, 0).await?;
    connection.send(encode_requests(path, authorization), STREAM_COUNT).await?;
    acknowledge_frames(&mut connection).await
}

/// Grants a window for every response, but never reads the socket.
pub async fn stall_socket(client: &Client, path: &str, authorization: Option<&str>) -> Result<()> {
    let mut connection = open_connection(client, OPEN_WINDOW_BYTES).await?;
    connection.send(encode_requests(path, authorization), STREAM_COUNT).await?;
    connection.probe_until_closed(&encode_frame(FRAME_UNKNOWN, 0, 0, &[])).await
}

async fn open_connection(client: &Client, window_bytes: u32) -> Result<CountedConnection<'_>> {
    let setting = [&SETTINGS_INITIAL_WINDOW_SIZE.to_be_bytes()[..], &window_bytes.to_be_bytes()];
    let mut bytes = [PREFACE, &encode_frame(FRAME_SETTINGS, 0, 0, &setting.concat())].concat();
    if let Some(increment) = window_bytes.checked_sub(DEFAULT_WINDOW_BYTES) {
        bytes.extend(encode_frame(FRAME_WINDOW_UPDATE, 0, 0, &increment.to_be_bytes()));
    }
    let mut connection = client.connect().await?;
    connection.send(bytes, 0).await?;
    Ok(connection)
}

/// Returns when the service has closed the connection or reset all of its streams.
async fn acknowledge_frames(connection: &mut CountedConnection<'_>) -> Result<()> {
    let mut reset_count = 0;
    while reset_count < STREAM_COUNT {
        let mut header = [0; 9];
        connection.inner.stream.read_exact(&mut header).await?;
        let [length_high, length_middle, length_low, frame_type, flags, ..] = header;
        let length = u32::from_be_bytes([0, length_high, length_middle, length_low]);
        let mut payload = vec![0; length as usize];
        connection.inner.stream.read_exact(&mut payload).await?;
        match (frame_type, flags & FLAG_ACK) {
            (FRAME_SETTINGS, 0) => {
                connection.send(encode_frame(FRAME_SETTINGS, FLAG_ACK, 0, &[]), 0).await?;
            }
            (FRAME_PING, 0) => {
                connection.send(encode_frame(FRAME_PING, FLAG_ACK, 0, &payload), 0).await?;
            }
            (FRAME_RST_STREAM, _) => reset_count += 1,
            _ => {}
        }
    }
    Ok(())
}

fn encode_requests(path: &str, authorization: Option<&str>) -> Vec<u8> {
    let mut headers =
        vec![(":method", "GET"), (":scheme", "http"), (":authority", "service"), (":path", path)];
    headers.extend(authorization.map(|value| ("authorization", value)));
    let mut block = Vec::new();
    for (name, value) in headers {
        // A literal field without indexing (RFC 7541, section 6.2.2).
        block.push(0);
        encode_string(name, &mut block);
        encode_string(value, &mut block);
    }
    let flags = FLAG_END_STREAM | FLAG_END_HEADERS;
    let stream_ids = (1..).step_by(2).take(STREAM_COUNT);
    let frames: Vec<_> =
        stream_ids.map(|stream_id| encode_frame(FRAME_HEADERS, flags, stream_id, &block)).collect();
    frames.concat()
}

/// Appends `text` after its length, an integer with a 7-bit prefix (RFC 7541, section 5.1).
fn encode_string(text: &str, output: &mut Vec<u8>) {
    output.push(text.len().min(0x7f) as u8);
    if let Some(mut remainder) = text.len().checked_sub(0x7f) {
        while remainder >= 0x80 {
            output.push(remainder as u8 | 0x80);
            remainder >>= 7;
        }
        output.push(remainder as u8);
    }
    output.extend_from_slice(text.as_bytes());
}

fn encode_frame(frame_type: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[frame_type, flags], &stream_id.to_be_bytes(), payload].concat()
}
