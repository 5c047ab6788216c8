//! What the commands that ask a coordinator share: the wait for its answer, tables and JSON.

use std::io::{self, Write};
use std::time::Duration;

use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::ser::Formatter;
use tabwriter::TabWriter;

use crate::cluster::client::Value;
use crate::cluster::model::rpc::RpcResult;
use crate::error::{Result, error};
use crate::security::Owner;
use crate::wire::address::Address;
use crate::wire::printable;
use crate::wire::proto::DESCRIPTORS;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The most items that a page of a list can have.
pub(super) const PAGE_SIZE: u32 = 1000;

/// Waits for the answer to a call to `server`.
pub(super) async fn answer<T>(server: &Address, call: impl Future<Output = RpcResult<T>>) -> Result<T> {
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, call).await;
    Ok(answer.map_err(|_| error!(Timeout, "{server} does not answer"))??.into_inner())
}

/// Writes aligned columns, or a line such as "No workers." if there are no rows.
pub(super) fn write_table<const COLUMNS: usize>(
    output: &mut dyn Write,
    subject: &str,
    headings: [&str; COLUMNS],
    rows: impl ExactSizeIterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    if rows.len() == 0 {
        return writeln!(output, "No {subject}.");
    }
    let mut table = TabWriter::new(output);
    writeln!(table, "{}", headings.join("\t"))?;
    for row in rows {
        let cell = |text: String| if text.is_empty() { "-".into() } else { printable(&text) };
        writeln!(table, "{}", row.map(cell).join("\t"))?;
    }
    table.flush()
}

/// Writes the message in protobuf's JSON mapping, with every field and under its name in the `.proto` file.
pub(super) fn write_json<T: Message + Name>(
    output: &mut dyn Write,
    message: &T,
    layout: impl Formatter,
) -> io::Result<()> {
    let pool = DescriptorPool::decode(DESCRIPTORS).expect("the build wrote valid descriptors");
    let descriptor = pool.get_message_by_name(&T::full_name()).expect("every message has a descriptor");
    let message = DynamicMessage::decode(descriptor, message.encode_to_vec().as_slice())?;
    let options = SerializeOptions::new()
        .skip_default_fields(false)
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false);
    message.serialize_with_options(
        &mut serde_json::Serializer::with_formatter(&mut *output, layout),
        &options,
    )?;
    writeln!(output)
}

/// A group's or a run's name, behind that of its owner unless that is the default one.
pub(super) fn owned_name(owner: &str, name: &str) -> String {
    if owner.is_empty() || owner == Owner::DEFAULT.name() {
        name.to_owned()
    } else if name.is_empty() {
        format!("{owner}: -")
    } else {
        format!("{owner}: {name}")
    }
}

/// Writes a value: once if it is one whole array, and else for each device.
pub(super) fn write_value(
    output: &mut dyn Write,
    name: &str,
    value: &Value,
    device_name: impl Fn(usize) -> String,
) -> io::Result<()> {
    if let Value::Replicated(whole) = value {
        return writeln!(output, "{}: {whole}", printable(name));
    }
    writeln!(output, "{}", printable(name))?;
    let mut tensors = value.tensors().iter().enumerate();
    tensors.try_for_each(|(device, tensor)| writeln!(output, "  {}: {tensor}", device_name(device)))
}
