//! `pinflow info`: what `run` would find in the same inputs. Only headers are read.

use std::path::PathBuf;

use pinflow::Bytes;
use pinflow_formats::{Dataset, Format, Tensors};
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
            new.for_each(|note| console::say(format_args!("note: {note}")));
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
    let whole_model = input.tensor.is_none()
        && input.raw()?.is_none()
        && pinflow_formats::detect(path).is_ok_and(Format::has_tensors);
    let mut outcome = match input.open(&[path]) {
        Ok(dataset) => {
            dataset.notices().iter().for_each(|note| console::say(format_args!("note: {note}")));
            let mut outcome = describe(&name, &dataset);
            if let Some(tensors) = whole_model.then(|| Tensors::open(path).ok()).flatten() {
                let listed = list(&name, &tensors);
                (outcome.text, outcome.json["tensors"]) =
                    (listed.text, listed.json["tensors"].clone());
            }
            outcome
        }
        Err(_) if whole_model => {
            let tensors = Tensors::open(path)?;
            tensors.notices().iter().for_each(|note| console::say(format_args!("note: {note}")));
            let mut outcome = list(&name, &tensors);
            outcome.json["notices"] = tensors.notices().into();
            outcome
        }
        Err(error) => return Err(error),
    };
    outcome.json["path"] = name.into();
    Ok(outcome)
}

fn describe(name: &str, dataset: &Dataset) -> Outcome {
    let (format, layout, files) = (dataset.format(), dataset.layout(), dataset.files().len());
    let (record, stored) = (layout.record(), Bytes(dataset.stored_bytes()));
    let mut text = format!("{name}: {format}, {layout}, {}\n", Bytes(layout.bytes()));
    let (records, each) = (counted(layout.records(), "record"), Bytes(record.bytes()));
    text += &format!("  {records} of {each}; {stored} on disk in {}\n", counted(files, "file"));
    for (name, values) in [("spacing", dataset.spacing()), ("origin", dataset.origin())] {
        text.extend(values.map(|values| format!("  {name} {values:?}\n")));
    }
    let json = json!({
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
    Outcome { json, text }
}

fn list(name: &str, tensors: &Tensors) -> Outcome {
    let bytes: usize = tensors.iter().map(|(_, tensor)| tensor.layout().bytes()).sum();
    let format = pinflow_formats::detect(&tensors.files()[0]).unwrap_or(Format::Safetensors);
    let count = counted(tensors.len(), "tensor");
    let width = tensors.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(80);
    let mut text = format!("{name}: {format}, {count}, {}\n", Bytes(bytes));
    let mut listed = Vec::<Value>::new();
    for (name, tensor) in tensors.iter() {
        let (layout, shown) = (tensor.layout(), name.replace(char::is_control, "\u{fffd}"));
        text += &format!("  {shown:<width$}  {layout}, {}\n", Bytes(layout.bytes()));
        listed.push(json!({
            "name": name,
            "shape": layout.shape(),
            "dtype": layout.dtype().name(),
            "bytes": layout.bytes(),
        }));
    }
    // `json!` would copy the list, which may be long.
    let mut json = json!({ "format": format.name(), "bytes": bytes });
    json["tensors"] = listed.into();
    Outcome { json, text }
}
