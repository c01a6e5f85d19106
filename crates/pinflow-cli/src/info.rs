//! `pinflow info`: what `run` would find in the same inputs. Only headers are read.

use std::path::PathBuf;

use pinflow::Bytes;
use pinflow_formats::{Contents, Dataset, Format, Tensors};
use serde_json::{Value, json};

use crate::common::{InputArgs, Outcome, Result, console, counted};

#[derive(clap::Args)]
pub struct Args {
    /// Files or folders
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,

    #[command(flatten)]
    input: InputArgs,
}

pub fn execute(args: &Args) -> Result<Outcome> {
    if let [path] = &args.inputs[..] {
        return one(path, &args.input);
    }
    let parts = args.inputs.iter().map(|path| one(path, &args.input));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let mut whole = match args.input.open(&args.inputs) {
        Ok(dataset) => {
            let said = parts.iter().filter_map(|part| part.json["notices"].as_array()).flatten();
            let said: Vec<_> = said.collect();
            let new = dataset.notices().iter().filter(|note| said.iter().all(|said| said != note));
            new.for_each(console::note);
            describe("together", &dataset)
        }
        Err(why) => Outcome {
            json: json!({ "not_joinable": why.to_string() }),
            text: format!("These do not form one data set: {why}\n"),
        },
    };
    whole.text.insert_str(0, &parts.iter().map(|part| &*part.text).collect::<String>());
    whole.json["inputs"] = parts.into_iter().map(|part| part.json).collect();
    Ok(whole)
}

fn one(path: &PathBuf, input: &InputArgs) -> Result<Outcome> {
    let name = path.to_string_lossy();
    let contents = match input.part.is_given() {
        true => None,
        false => input.options()?.open_contents([path]).ok(),
    };
    let mut outcome = match contents {
        Some(Contents::Tensors(tensors)) => {
            let listed = list(&name, &tensors);
            // The only tensor, or a series, is also described as `run` reads it.
            match input.open(&[path]) {
                Ok(dataset) => {
                    let mut json = describe(&name, &dataset).json;
                    json["tensors"] = listed.json["tensors"].clone();
                    Outcome { json, text: listed.text }
                }
                Err(_) => listed,
            }
        }
        Some(Contents::Array(dataset)) => describe(&name, &dataset),
        _ => describe(&name, &input.open(&[path])?),
    };
    let notices = outcome.json["notices"].as_array().into_iter().flatten();
    notices.filter_map(Value::as_str).for_each(console::note);
    outcome.json["path"] = name.into();
    Ok(outcome)
}

fn describe(name: &str, dataset: &Dataset) -> Outcome {
    let format = dataset.format();
    let layout = dataset.layout();
    let files = dataset.files().len();
    let record = layout.record();
    let stored = Bytes(dataset.stored_bytes());
    let mut text = format!("{name}: {format}, {layout}, {}\n", Bytes(layout.bytes()));
    let records = counted(layout.records(), "record");
    let each = Bytes(record.bytes());
    let parts = counted(files, if format == Format::Zarr { "folder" } else { "file" });
    text += &format!("  {records} of {each}; {stored} on disk in {parts}\n");
    for (name, values) in [("spacing", dataset.spacing()), ("origin", dataset.origin())] {
        text.extend(values.map(|values| format!("  {name} {values:?}\n")));
    }
    let mut json = json!({
        "format": format.name(),
        "shape": layout.shape(),
        "dtype": layout.dtype().name(),
        "bytes": layout.bytes(),
        "records": layout.records(),
        "record_bytes": record.bytes(),
        "stored_bytes": stored.0,
        "files": files,
        "spacing": dataset.spacing(),
        "origin": dataset.origin(),
        "notices": dataset.notices(),
    });
    for (name, value) in dataset.details() {
        text += &format!("  {name} {}\n", printable(value));
        json[name] = detail(value);
    }
    Outcome { json, text }
}

/// A detail's value, as a number if it is one.
fn detail(value: &str) -> Value {
    value.parse().map_or_else(|_| value.into(), Value::Number)
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn list(name: &str, tensors: &Tensors) -> Outcome {
    let bytes: usize = tensors.iter().map(|(_, tensor)| tensor.layout().bytes()).sum();
    let format = pinflow_formats::detect(&tensors.files()[0]).unwrap_or(Format::Safetensors);
    let count = counted(tensors.len(), if format.has_tensors() { "tensor" } else { "array" });
    let width = tensors.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(80);
    let mut text = format!("{name}: {format}, {count}, {}\n", Bytes(bytes));
    let mut listed = Vec::<Value>::new();
    for (name, tensor) in tensors.iter() {
        let layout = tensor.layout();
        text += &format!("  {:<width$}  {layout}, {}", printable(name), Bytes(layout.bytes()));
        let mut json = json!({
            "name": name,
            "shape": layout.shape(),
            "dtype": layout.dtype().name(),
            "bytes": layout.bytes(),
        });
        if let Some(spacing) = tensor.spacing() {
            text += &format!("; spacing {spacing:?}");
            json["spacing"] = spacing.into();
        }
        for (name, value) in tensor.details() {
            text += &format!("; {name} {}", printable(value));
            json[name] = detail(value);
        }
        text.push('\n');
        listed.push(json);
    }
    // `json!` would copy the list, which may be long.
    let mut json = json!({ "format": format.name(), "bytes": bytes, "notices": tensors.notices() });
    json["tensors"] = listed.into();
    Outcome { json, text }
}
