//! HTTP with nothing added, so that a test chooses every header.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::support::PATIENCE;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    headers: Vec<(String, String)>,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|it| it.0.eq_ignore_ascii_case(name)).map_or("", |it| &it.1)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }
}

#[derive(Clone)]
pub struct Http {
    pub address: String,
    pub host: String,
    pub cookie: String,
}

impl Http {
    pub fn new(url: &str) -> Self {
        let address = url.trim_start_matches("http://").to_owned();
        Self { host: address.clone(), address, cookie: String::new() }
    }

    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, &Value::Null).unwrap()
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> std::io::Result<Response> {
        let Self { address, host, cookie } = self;
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\nCookie: {cookie}\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(request.as_bytes())?;
        let mut reader = BufReader::new(stream);
        let mut lines = (&mut reader).lines();
        let first = lines.next().ok_or(std::io::ErrorKind::UnexpectedEof)??;
        let headers = lines.map_while(|line| {
            line.ok()?.split_once(':').map(|(name, value)| (name.into(), value.trim().into()))
        });
        let status = first.split(' ').nth(1).unwrap().parse().unwrap();
        let mut response = Response { status, headers: headers.collect(), body: String::new() };
        let length = response.header("content-length").parse().unwrap_or(0);
        reader.take(length).read_to_string(&mut response.body)?;
        Ok(response)
    }
}
