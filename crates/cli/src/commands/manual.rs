//! `mountsnap manual`: man pages and shell completions, made from the same definitions as `--help`.

use std::io;
use std::path::{Path, PathBuf};

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use mountsnap_core::Text;

use crate::Cli;
use crate::output::{Failure, Outcome};

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/mountsnap"),
    (Shell::Zsh, "zsh/site-functions/_mountsnap"),
    (Shell::Fish, "fish/vendor_completions.d/mountsnap.fish"),
];

/// Write the man pages, and the completions for bash, zsh and fish
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap manual /usr/local/share")]
pub struct Args {
    /// The directory that holds man/, bash-completion/, zsh/ and fish/; what is missing is made
    #[arg(value_name = "DIR")]
    share: PathBuf,
}

impl Args {
    pub fn run(self) -> Outcome {
        for (shell, name) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mountsnap", &mut script);
            self.write(name, &script)?;
        }
        let mut top = Cli::command().disable_help_subcommand(true);
        top.build();
        for command in top.get_subcommands().chain([&top]) {
            let man = Man::new(command.clone()).source(concat!("mountsnap ", env!("CARGO_PKG_VERSION")));
            self.write(&format!("man/man1/{}", man.get_filename()), &page(&man, command)?)?;
        }
        Ok(0)
    }

    fn write(&self, name: &str, content: &[u8]) -> Outcome<()> {
        let path = self.share.join(name);
        std::fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))
            .and_then(|()| std::fs::write(&path, content))
            .map_err(|error| Failure::Io(format!("{:?}", Text::from(path)), error))
    }
}

/// For a command whose `--help` does not end with its exit status.
fn usual_status(command: &str) -> &'static str {
    match command {
        "diff" => "0 if nothing differs, 1 if something does, and 2 on trouble.",
        _ => "0, or 1 on failure and 2 for bad usage.",
    }
}

/// The kernel and the privilege that a command needs.
fn requirements(command: &str) -> &'static str {
    match command {
        "dump" => "Root, or the user who owns the tree's user namespace.",
        "restore" => "Root, or a kernel that lets the user make a user namespace. Engine v2 needs Linux 5.15.",
        "hook" => "Root, as CRIU runs it.",
        "tar" => "Root, of the host or of a user namespace, as CRIU runs it.",
        "check" => "No privilege. The answers hold for the user who asks.",
        "manual" => "No privilege.",
        "mountsnap" => "The page of each command says what privilege it needs.",
        _ => {
            "No privilege for an image. A live process needs what a dump does: root, or the owner of its user namespace."
        }
    }
}

fn page(man: &Man, command: &clap::Command) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    man.render_title(&mut out)?;
    man.render_name_section(&mut out)?;
    man.render_synopsis_section(&mut out)?;
    man.render_description_section(&mut out)?;
    man.render_options_section(&mut out)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut out)?;
    }

    // The text that ends `--help` has notes, examples and statuses, in this order.
    let closing = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (rest, status) = closing.split_once("Exit status:").unwrap_or((&closing, usual_status(command.get_name())));
    let (notes, examples) = rest.split_once("Examples:\n").or(rest.split_once("Example:\n")).unwrap_or((rest, ""));
    let mut roff = Roff::new();
    for (heading, lines) in [("NOTES", notes), ("EXAMPLES", examples)] {
        if !lines.trim().is_empty() {
            roff.control("SH", [heading]).control("nf", []);
            for line in lines.trim_end().lines() {
                roff.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
            }
            roff.control("fi", []);
        }
    }
    roff.control("SH", ["EXIT STATUS"]).text([roman(status.trim())]);
    roff.control("SH", ["REQUIREMENTS"])
        .text([roman("Linux 5.10 or later. "), roman(requirements(command.get_name()))]);
    roff.control("SH", ["SEE ALSO"]);
    let others = [("mountsnap", "(1), "), ("criu", "(8), "), ("mount_namespaces", "(7)")];
    let others = others.into_iter().filter(|(name, _)| *name != command.get_name());
    roff.text(others.flat_map(|(name, section)| [bold(name), roman(section)]).collect::<Vec<_>>());
    roff.to_writer(&mut out).map(|()| out)
}
