//! The terminal that we were started on.

use std::io::{stderr, stdin};

use bus_schema::v1::TerminalSize;
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};
use terminal_size::{Height, Width};

pub fn is_in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Whether stderr is a terminal in raw mode, where a newline alone only moves down.
pub fn needs_carriage_returns() -> bool {
    tcgetattr(stderr()).is_ok_and(|modes| !modes.output_flags.contains(OutputFlags::OPOST))
}

pub fn size() -> Option<TerminalSize> {
    let (Width(columns), Height(rows)) = terminal_size::terminal_size()?;
    Some(TerminalSize::new(rows, columns))
}

/// Passes every key on as it is, Ctrl-C included. Dropping it puts the terminal back as it was.
#[derive(Default)]
pub struct RawMode {
    saved: Option<Termios>,
}

impl RawMode {
    /// It may be repeated, which mends what a shell did while we were stopped. It does nothing if
    /// stdin is not a terminal, or is somebody else's just now.
    pub fn enter(&mut self) -> nix::Result<()> {
        let Some(mut modes) = tcgetattr(stdin()).ok().filter(|_| !is_in_background()) else {
            return Ok(());
        };
        self.saved.get_or_insert_with(|| modes.clone());
        cfmakeraw(&mut modes);
        tcsetattr(stdin(), SetArg::TCSANOW, &modes)
    }

    pub fn leave(&mut self) {
        if let Some(saved) = self.saved.take().filter(|_| !is_in_background())
            && let Err(errno) = tcsetattr(stdin(), SetArg::TCSANOW, &saved)
        {
            tracing::debug!(%errno, "the terminal has gone");
        }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.leave();
    }
}
