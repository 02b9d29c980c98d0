//! Headless Chromium, driven through chromedriver's WebDriver protocol.

use std::cell::RefCell;
use std::path::Path;
use std::process::Command;
use std::sync::{PoisonError, RwLockReadGuard};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::Http;
use crate::support::{INTERFACES, Process, cannot_run, scratch, wait_for, wait_until};

pub const ARROW_RIGHT: &str = "\u{e014}";
pub const ENTER: &str = "\u{e007}";

const FLAGS: [&str; 12] = [
    "--headless",
    // Its sandbox refuses root. It sees only our own pages.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-breakpad",
    "--disable-sync",
    // The last four would each start a renderer that shows no page of ours.
    "--disable-features=AutofillServerCommunication,OptimizationHints,PasswordLeakDetection,\
     InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess",
];

/// As root Chromium raises its own priority, and starves the servers of every test beside it.
fn chromedriver() -> Command {
    let humbly = |program| {
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set=-sys_nice", "--inh-caps=-sys_nice", program]);
        command
    };
    let is_possible = humbly("true").output().is_ok_and(|it| it.status.success());
    if is_possible { humbly("chromedriver") } else { Command::new("chromedriver") }
}

pub struct Browser {
    site: String,
    http: Http,
    session: String,
    /// What was last looked at, to show if a test fails.
    seen: RefCell<String>,
    _driver: Process,
    _home: TempDir,
    _interfaces: RwLockReadGuard<'static, ()>,
}

impl Browser {
    /// `None` if there is no browser here, which it has said.
    pub fn start(site: &str) -> Option<Self> {
        if Command::new("chromedriver").arg("--version").output().is_err() {
            cannot_run("it needs chromedriver: run tests/tools/dashboard");
            return None;
        }
        let _interfaces = INTERFACES.read().unwrap_or_else(PoisonError::into_inner);
        let (home, mut command) = (scratch(), chromedriver());
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path());
        let driver = Process::spawn(&mut command);
        let port: u16 = wait_for("chromedriver to listen", || {
            driver.stdout().split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        });
        let http = Http::new(&format!("127.0.0.1:{port}"));
        let wishes = json!({"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let wishes = json!({"capabilities": {"alwaysMatch": wishes}});
        let reply = http.send("POST", "/session", &wishes).unwrap().json();
        let id = reply["value"]["sessionId"].as_str().unwrap_or_else(|| panic!("{reply}"));
        let (site, session, seen) = (site.into(), format!("/session/{id}"), RefCell::default());
        let browser = Self { site, http, session, seen, _driver: driver, _home: home, _interfaces };
        browser.resize(1280, 900);
        Some(browser)
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let reply = self.http.send("POST", &format!("{}/{path}", self.session), &body).unwrap();
        assert_eq!(reply.status, 200, "{path} {body}: {}", reply.body);
        reply.json()["value"].take()
    }

    #[track_caller]
    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.call("goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    #[track_caller]
    pub fn open(&self, path: &str) {
        self.call("url", json!({"url": format!("{}{path}", self.site)}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    #[track_caller]
    pub fn count(&self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({selector:?}).length")).as_u64().unwrap()
    }

    /// Of the first element that matches, as it is shown.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({selector:?})?.innerText ?? ''"));
        self.seen.replace(format!("{selector}: {}", text.as_str().unwrap()));
        text.as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn sees(&self, selector: &str, part: &str) {
        wait_until(&format!("{part:?} in {selector}"), || self.text(selector).contains(part));
    }

    #[track_caller]
    pub fn sees_exactly(&self, count: u64, selector: &str) {
        wait_until(&format!("{count} of {selector}"), || self.count(selector) == count);
    }

    #[track_caller]
    fn element(&self, selector: &str) -> String {
        wait_until(selector, || self.count(selector) > 0);
        let found = self.call("element", json!({"using": "css selector", "value": selector}));
        format!("element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.call(&format!("{}/click", self.element(selector)), json!({}));
    }

    #[track_caller]
    pub fn press(&self, selector: &str, keys: &str) {
        self.call(&format!("{}/value", self.element(selector)), json!({"text": keys}));
    }

    /// From any page, to which it then returns.
    #[track_caller]
    pub fn log_in(&self, user: &str, password: &str) {
        self.click("header a[href^='/login']");
        self.press("[name=user]", user);
        self.press("[name=password]", &format!("{password}{ENTER}"));
        self.sees("header", "Log out");
    }

    pub fn resize(&self, width: u32, height: u32) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        self.devtools("Emulation.setScrollbarsHidden", json!({"hidden": true}));
    }

    /// Checks that the page fits a desk in light colours and a phone in dark ones, and that it has
    /// broken no rule of the browser. With `TENDER_SCREENSHOTS=DIR` it leaves a picture of each.
    #[track_caller]
    pub fn inspect(&self, name: &str) {
        for (width, scheme) in [(360, "dark"), (1280, "light")] {
            let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
            self.devtools("Emulation.setEmulatedMedia", json!({"features": features}));
            self.resize(width, 900);
            if let Some(folder) = std::env::var_os("TENDER_SCREENSHOTS") {
                self.screenshot(width, &Path::new(&folder).join(format!("{name}-{width}.png")));
            }
            let needed = self.evaluate("document.documentElement.scrollWidth");
            assert_eq!(needed, width, "{name} must be scrolled sideways");
        }
        let errors = self.call("se/log", json!({"type": "browser"}));
        // A refusal by the server is logged too, and tests look at those themselves.
        let mut errors = errors.as_array().unwrap().iter().filter(|it| it["source"] != "network");
        assert_eq!(errors.next(), None, "on {name}");
    }

    fn screenshot(&self, width: u32, path: &Path) {
        let height = self.evaluate("document.documentElement.scrollHeight");
        let clip = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
        let shot = json!({"clip": clip, "captureBeyondViewport": true});
        let data = self.devtools("Page.captureScreenshot", shot)["data"].take();
        std::fs::write(path, BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the browser last saw {}", self.seen.borrow());
        }
        if let Err(error) = self.http.send("DELETE", &self.session, &Value::Null) {
            eprintln!("cannot close the browser: {error}");
        }
    }
}
