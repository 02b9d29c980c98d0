//! A real terminal, with a shell script as its session.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};

use super::{Cluster, wait_for, wait_until};

pub struct Terminal {
    /// `None` once the window has been closed.
    master: Option<File>,
    slave: OwnedFd,
    session: Child,
    screen: String,
    /// How much of the screen has been expected.
    seen: usize,
}

impl Terminal {
    /// It has 30 rows and 100 columns. The script finds the binary under test in `$TENDER`.
    pub fn run(cluster: &Cluster, script: &str) -> Self {
        let size = Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        for end in [&pty.master, &pty.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        fcntl(&pty.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let (tender, mut command) = (cluster.command(&[]), Command::new("env"));
        // A test run in the background inherits ignored signals, which a new terminal would not have.
        command.args(["--default-signal", "setsid"]);
        for (name, value) in tender.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.env("TENDER", tender.get_program()).env("TERM", "xterm").env("HISTFILE", "");
        command.args(["--ctty", "bash", "-c", script]).current_dir(cluster.path(""));
        let end = || pty.slave.try_clone().unwrap();
        let session = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let master = Some(pty.master.into());
        Self { master, slave: pty.slave, session, screen: String::new(), seen: 0 }
    }

    pub fn pid(&self) -> u32 {
        self.session.id()
    }

    /// All that has been read of it.
    pub fn screen(&self) -> &str {
        &self.screen
    }

    pub fn press(&self, keys: &str) {
        self.master.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until this is shown, after whatever was expected last.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        self.seen += wait_for(&format!("the terminal to show {text:?}"), || {
            let mut bytes = [0; 4096];
            match self.master.as_ref().unwrap().read(&mut bytes) {
                Ok(count) => self.screen += &String::from_utf8_lossy(&bytes[..count]),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
            self.screen[self.seen..].find(text).map(|at| at + text.len())
        });
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let mut stty = Command::new("stty");
        stty.args(["rows", &rows.to_string(), "columns", &columns.to_string()]);
        assert!(stty.stdin(self.slave.try_clone().unwrap()).status().unwrap().success());
    }

    pub fn is_raw(&self) -> bool {
        let cooked = LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG;
        !tcgetattr(&self.slave).unwrap().local_flags.contains(cooked)
    }

    #[track_caller]
    pub fn await_raw(&self) {
        wait_until("the terminal to be in raw mode", || self.is_raw());
    }

    pub fn close_window(&mut self) {
        self.master = None;
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_for("the terminal's session to end", || self.session.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.session.kill().unwrap();
        self.session.wait().unwrap();
        if std::thread::panicking() {
            eprintln!("--- the terminal showed\n{:?}", self.screen);
        }
    }
}
