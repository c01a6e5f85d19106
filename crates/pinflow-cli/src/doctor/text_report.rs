//! The doctor's text: headings, labelled rows and lists, wrapped for a terminal.

use std::fmt::Display;

const WIDTH: usize = 100;

#[derive(Default)]
pub struct TextReport(String);

impl TextReport {
    pub fn heading(&mut self, title: &str) {
        let gap = if self.0.is_empty() { "" } else { "\n" };
        self.0 += &format!("{gap}{title}\n");
    }

    pub fn row(&mut self, label: &str, text: impl Display) {
        self.wrap(format!("  {label:<14}"), &text.to_string());
    }

    pub fn item(&mut self, text: impl Display) {
        self.wrap("  -".into(), &text.to_string());
    }

    pub fn finish(self) -> String {
        self.0
    }

    fn wrap(&mut self, mut line: String, text: &str) {
        let indent = line.len();
        for word in text.split_whitespace() {
            if line.len() > indent && line.len() + 1 + word.len() > WIDTH {
                self.0 += &(std::mem::replace(&mut line, " ".repeat(indent)) + "\n");
            }
            line = line + " " + word;
        }
        self.0 += &(line + "\n");
    }
}
