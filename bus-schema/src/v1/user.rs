//! Users and their settings.

use crate::{RoleName, UserName};

message! {
    pub struct UserRow {
        name: UserName,
        /// Of jobs and frameworks that name none.
        default_role: RoleName,
        /// The Unix account of their tasks, on agents with no `--run-as`.
        account: String,
        ;
        admin: bool,
        /// The roles that they may use, with all beneath them. An administrator may use any.
        roles: Vec<RoleName>,
    }
}

message! {
    /// The caller, as the cluster sees them.
    pub struct Identity {
        name: UserName,
        default_role: RoleName,
        account: String,
        ;
        admin: bool,
        roles: Vec<RoleName>,
        /// The cluster keeps no list of users, so the caller may use and change any role.
        open: bool,
        /// For an administrator of `tender dev`: the folder with its credentials.
        folder: Option<String>,
    }
}

message! {
    /// Adds a user or changes one. What is left out is kept.
    pub struct SetUser {
        name: UserName,
        ;
        admin: Option<bool>,
        default_role: Option<RoleName>,
        /// Roles to open to them, and roles to close again.
        open: Vec<RoleName>,
        close: Vec<RoleName>,
        account: Option<String>,
    }
}

message! {
    /// Their jobs are cancelled and their frameworks torn down.
    pub struct RemoveUser { name: UserName, ; }
}
