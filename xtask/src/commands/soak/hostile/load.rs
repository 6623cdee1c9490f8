//! The hostile loads, and the size of each.

use anyhow::Result;
use clap::ValueEnum;

use super::client::Client;
use super::{http1, http2};
use crate::commands::soak::fixture::{PAGE_13_KB, PAGE_22_KB};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Load {
    /// Unread HTTP/1 responses: a page of 1.4 MB, or 16 pipelined pages of 140 kB
    Http1Stalled,
    /// 190 pages of 13 kB on each connection, with a flow-control window of 0
    Http2ClosedWindow,
    /// The same with an open window and an unread socket
    Http2Unread,
    /// 190 OpenAPI documents on each connection, with a flow-control window of 0
    Http2ClosedWindowAnonymous,
    /// The same with an open window and an unread socket
    Http2UnreadAnonymous,
    /// One connection that requests 22 kB pages, with a flow-control window of 0
    Http2Single,
    /// Anonymous requests that are one byte short of a 128 KiB body
    AnonymousBodies,
    /// Connections beyond the limit: idle after a request, or with an unfinished 30 KiB head
    AnonymousConnections,
    /// Simultaneous list, place and cancel requests beyond the limit
    GreedyRequests,
    /// Event streams beyond the limit
    GreedyStreams,
    /// Placements whose 128 KiB body ends a byte at a time
    GreedyBodies,
}

pub struct LoadSize {
    pub connection_count: usize,
    pub connections_per_second: u32,
}

impl Load {
    pub fn get_name(self) -> String {
        self.to_possible_value().expect("no variant is skipped").get_name().to_owned()
    }

    pub fn get_size(self) -> LoadSize {
        let (connection_count, connections_per_second) = match self {
            Self::Http1Stalled => (200, 5),
            Self::Http2ClosedWindow
            | Self::Http2Unread
            | Self::Http2ClosedWindowAnonymous
            | Self::Http2UnreadAnonymous => (180, 4),
            Self::Http2Single => (1, 1),
            Self::AnonymousBodies | Self::GreedyBodies => (200, 50),
            Self::AnonymousConnections => (12_600, 600),
            Self::GreedyRequests => (1300, 200),
            Self::GreedyStreams => (4300, 200),
        };
        LoadSize { connection_count, connections_per_second }
    }

    /// Runs one connection until the service closes or refuses it.
    pub async fn run_client(self, client: &Client) -> Result<()> {
        let token = Some(client.fixture.greedy.authorization.as_str());
        match self {
            Self::Http1Stalled => http1::stall_responses(client).await,
            Self::Http2ClosedWindow => http2::stall_window(client, PAGE_13_KB, token).await,
            Self::Http2Unread => http2::stall_socket(client, PAGE_13_KB, token).await,
            Self::Http2ClosedWindowAnonymous => {
                http2::stall_window(client, "/openapi.json", None).await
            }
            Self::Http2UnreadAnonymous => http2::stall_socket(client, "/openapi.json", None).await,
            Self::Http2Single => http2::stall_window(client, PAGE_22_KB, token).await,
            Self::AnonymousBodies => http1::send_incomplete_body(client).await,
            Self::AnonymousConnections => http1::hold_connection(client).await,
            Self::GreedyRequests => http1::send_request_bursts(client).await,
            Self::GreedyStreams => http1::hold_event_stream(client).await,
            Self::GreedyBodies => http1::send_slow_body(client).await,
        }
    }
}
