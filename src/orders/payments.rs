//! The events that orders react to.

use anyhow::{Context, bail};

use super::order::Status;
use super::store;
use crate::inbox::{Event, PermanentError, Transaction};

pub async fn payment_succeeded(transaction: &mut Transaction, event: &Event) -> anyhow::Result<()> {
    let id = event.subject.as_deref().and_then(|subject| subject.trim().parse().ok());
    let id = id.ok_or_else(|| {
        PermanentError::new(format!("the subject {:?} is not an order id", event.subject))
    })?;
    // Worth another try: the payment may only have come before its order.
    let mut order = store::lock(transaction, id).await?.context("there is no such order")?;
    match order.status {
        Status::Placed => store::change(transaction, &mut order, Status::Paid, "order.paid").await,
        Status::Paid => Ok(()),
        Status::Cancelled => {
            bail!(PermanentError::new(format!(
                "order {id} was cancelled, so the payment needs a refund"
            )))
        }
    }
}
