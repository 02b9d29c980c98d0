//! A request that cannot be answered, told as the API tells it.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bus_schema::ParseError;
use serde_json::json;
use tender_client::Error;

#[derive(Debug)]
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn needs_login() -> Self {
        Self(StatusCode::UNAUTHORIZED, "log in to see this".into())
    }

    pub fn not_found(message: String) -> Self {
        Self(StatusCode::NOT_FOUND, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = error.code().and_then(|code| StatusCode::from_u16(code.status()).ok());
        let message = match error {
            Error::Refused(problem) => problem.message,
            other => other.to_string(),
        };
        Self(status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE), message)
    }
}

impl From<ParseError> for Failure {
    fn from(error: ParseError) -> Self {
        Self::not_found(error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}
