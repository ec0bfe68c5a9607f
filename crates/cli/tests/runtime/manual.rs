//! `--help`, the man pages and the completions.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    every_command_has_a_page_and_examples_that_parse,
    man_formats_the_pages_without_a_warning,
    bash_completes_commands_and_flags,
];

fn commands() -> Vec<String> {
    let listed = sh("mountsnap --help | awk '/^Commands:/, /^$/ { if (/^  [a-z]/ && $1 != \"help\") print $1 }'");
    assert!(listed.contains("restore"), "{listed}");
    listed.lines().map(String::from).collect()
}

fn every_command_has_a_page_and_examples_that_parse() {
    sh("mountsnap manual share");
    for command in commands() {
        let help = sh(&format!("mountsnap {command} --help"));
        let page = sh(&format!("cat share/man/man1/mountsnap-{command}.1"));
        for heading in ["SYNOPSIS", "OPTIONS", "EXAMPLES", "\"EXIT STATUS\"", "REQUIREMENTS"] {
            assert!(page.contains(&format!(".SH {heading}\n")), "{command} lacks {heading}");
        }
        let examples = help.split_once("\nExample").unwrap().1;
        for example in examples.lines().filter(|line| line.starts_with("  mountsnap ")) {
            // A flag that is unknown fails before `--help` is reached.
            let flags = example.split(" -- ").next().and_then(|line| line.split(['|', '>']).next()).unwrap();
            sh(&format!("{flags} --help"));
        }
        sh(&format!("grep -qw {command} share/zsh/site-functions/_mountsnap"));
        sh(&format!("grep -qw {command} share/fish/vendor_completions.d/mountsnap.fish"));
    }
    says("mountsnap manual /dev/null/share", 1, &["cannot write \"/dev/null/share/"]);
}

fn man_formats_the_pages_without_a_warning() {
    need(&["man"]);
    sh("mountsnap manual share");
    let ran = run("for page in share/man/man1/*; do LC_ALL=C.UTF-8 MANWIDTH=120 man --warnings -l $page; done");
    assert_eq!((ran.status, &*ran.err), (0, ""));
    assert!(ran.out.contains("--external 'mnt[data]:/srv/data' -- sh") && ran.out.contains("128+N"));
}

fn bash_completes_commands_and_flags() {
    let complete = |words: &str| {
        sh(&format!(
            "mountsnap manual share; set +u; . share/bash-completion/completions/mountsnap
            COMP_WORDS=(mountsnap {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _mountsnap mountsnap \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[*]}}\""
        ))
    };
    assert_eq!(complete("rest"), "restore");
    assert_eq!(complete("restore --bun"), "--bundle");
    assert_eq!(complete("restore --engine v"), "v2 v1");
}
