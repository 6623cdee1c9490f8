//! The two callers' tokens, and the orders that give their pages known sizes.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{local, wire};

/// An order with this many items is 1 kB of JSON, so a page with `limit=N` is N kB.
const SMALL_ORDER_ITEMS: usize = 6;
const SMALL_ORDER_COUNT: usize = 25;
/// An order with this many items is 14 kB of JSON.
const LARGE_ORDER_ITEMS: usize = 100;
const LARGE_ORDER_COUNT: usize = 100;
const SKU_LENGTH: usize = 97;

pub const PAGE_13_KB: &str = "/v1/orders?limit=13";
pub const PAGE_22_KB: &str = "/v1/orders?limit=22";

pub struct Fixture {
    pub addr: SocketAddr,
    /// The body of every placement during the soak, which keeps the page sizes constant.
    pub order_body: String,
    pub ordinary: Caller,
    pub greedy: Caller,
}

pub struct Caller {
    /// The value of the `Authorization` header.
    pub authorization: String,
    /// The caller's oldest small order. As a cursor it selects the large orders before it.
    pub order_id: String,
}

impl Fixture {
    pub async fn seed(addr: SocketAddr) -> Result<Self> {
        let ordinary = Caller::seed(addr, "ordinary", 0).await?;
        let greedy = Caller::seed(addr, "greedy", LARGE_ORDER_COUNT).await?;
        for (path, expected_kb) in [(PAGE_13_KB, 13), (PAGE_22_KB, 22)] {
            let page = wire::call(addr, &greedy.build_request("GET", path, "")).await?;
            let actual_kb = page.body.len() / 1000;
            ensure!(actual_kb == expected_kb, "{path} is {actual_kb} kB, expected {expected_kb}");
        }
        Ok(Self { addr, order_body: build_order_body(SMALL_ORDER_ITEMS), ordinary, greedy })
    }
}

impl Caller {
    async fn seed(addr: SocketAddr, subject: &str, large_order_count: usize) -> Result<Self> {
        let authorization = format!("Bearer {}", local::token(subject));
        let mut caller = Self { authorization, order_id: String::new() };
        for _ in 0..large_order_count {
            caller.place_order(addr, LARGE_ORDER_ITEMS).await?;
        }
        caller.order_id = caller.place_order(addr, SMALL_ORDER_ITEMS).await?;
        for _ in 1..SMALL_ORDER_COUNT {
            caller.place_order(addr, SMALL_ORDER_ITEMS).await?;
        }
        Ok(caller)
    }

    async fn place_order(&self, addr: SocketAddr, item_count: usize) -> Result<String> {
        let request = self.build_request("POST", "/v1/orders", &build_order_body(item_count));
        let response = wire::call(addr, &request).await?;
        ensure!(response.status == 201, "seeding an order returned {}", response.status);
        parse_order_id(&response.body)
    }

    pub fn build_request(&self, method: &str, path: &str, body: &str) -> String {
        let authorization = format!("Authorization: {}", self.authorization);
        let headers = [&authorization, "Content-Type: application/json"];
        wire::request(&format!("{method} {path}"), &headers, body)
    }
}

pub fn parse_order_id(body: &[u8]) -> Result<String> {
    let order: serde_json::Value = serde_json::from_slice(body)?;
    Ok(order["id"].as_str().context("the order has no `id`")?.to_owned())
}

fn build_order_body(item_count: usize) -> String {
    let item = json!({"sku": "s".repeat(SKU_LENGTH), "quantity": 1, "unit_price": 1250});
    json!({"currency": "EUR", "items": vec![item; item_count]}).to_string()
}
