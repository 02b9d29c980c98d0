//! Listings, role settings, questions about the cluster, and logs.

use bus_schema::v1::{
    AgentRow, Empty, Explanation, FairShare, FrameworkRow, Identity, List, LogChunk,
    MAX_LOG_WAIT_MS, Maintain, Maintained, Operation, ReadLog, RemoveUser, Reply, RoleRow,
    RoleSettings, SetRole, SetUser, Standing, TaskRow, UserRow, Want, WhyFramework,
};
use bus_schema::{AgentName, UserName, subject};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::Ask;
use crate::{Client, Error};

impl Client {
    pub async fn agents(&self) -> Result<Vec<AgentRow>, Error> {
        self.listing(Operation::Agents, List::new()).await
    }

    /// The live tasks, and with `all` also those that ended lately.
    pub async fn tasks(&self, all: bool) -> Result<Vec<TaskRow>, Error> {
        let mut list = List::new();
        list.all = all;
        self.listing(Operation::Tasks, list).await
    }

    pub async fn frameworks(&self) -> Result<Vec<FrameworkRow>, Error> {
        self.listing(Operation::Frameworks, List::new()).await
    }

    pub async fn roles(&self) -> Result<Vec<RoleRow>, Error> {
        self.listing(Operation::Roles, List::new()).await
    }

    /// Returns the role's settings as they now are, with any warnings about them.
    pub async fn set_role(&self, change: &SetRole) -> Result<Reply<RoleSettings>, Error> {
        self.about_cluster(Operation::SetRole, change).await
    }

    /// Changes what is not left out, and returns the settings as they now are.
    pub async fn fair_share(&self, change: &FairShare) -> Result<Reply<FairShare>, Error> {
        self.about_cluster(Operation::FairShare, change).await
    }

    pub async fn whoami(&self) -> Result<Identity, Error> {
        Ok(self.about_cluster(Operation::WhoAmI, &Empty::new()).await?.body)
    }

    /// For administrators, as are the next two.
    pub async fn users(&self) -> Result<Vec<UserRow>, Error> {
        self.listing(Operation::Users, List::new()).await
    }

    /// Changes what Tender lets them do. Their login is NATS' affair.
    pub async fn set_user(&self, change: &SetUser) -> Result<UserRow, Error> {
        Ok(self.about_cluster(Operation::SetUser, change).await?.body)
    }

    pub async fn remove_user(&self, name: &UserName) -> Result<(), Error> {
        let request = RemoveUser::new(name.clone());
        self.about_cluster::<Empty>(Operation::RemoveUser, &request).await.map(drop)
    }

    /// The agent gets no new tasks until [`Self::undrain`]. This and the next three are for administrators.
    pub async fn drain(&self, agent: &AgentName, reason: &str) -> Result<Maintained, Error> {
        self.drain_at(agent, reason, None).await
    }

    /// Until `at_ms` the agent still gets tasks whose time limits end before it.
    pub async fn drain_at(
        &self,
        agent: &AgentName,
        reason: &str,
        at_ms: Option<u64>,
    ) -> Result<Maintained, Error> {
        let mut request = Maintain::new(agent.clone());
        (request.reason, request.at_ms) = (reason.to_owned(), at_ms);
        Ok(self.about_cluster(Operation::Drain, &request).await?.body)
    }

    pub async fn undrain(&self, agent: &AgentName) -> Result<Maintained, Error> {
        Ok(self.about_cluster(Operation::Undrain, &Maintain::new(agent.clone())).await?.body)
    }

    /// Gives up an unreachable agent: its tasks are lost at once, and killed if it returns.
    pub async fn forget(&self, agent: &AgentName) -> Result<Maintained, Error> {
        Ok(self.about_cluster(Operation::Forget, &Maintain::new(agent.clone())).await?.body)
    }

    /// How a want would stand. Nothing is offered.
    pub async fn fit(&self, want: &Want) -> Result<Standing, Error> {
        Ok(self.about_cluster(Operation::Fit, want).await?.body)
    }

    pub async fn why_framework(&self, question: &WhyFramework) -> Result<Explanation, Error> {
        Ok(self.about_cluster(Operation::Why, question).await?.body)
    }

    /// One chunk of a task's output. It is tried once, since the caller knows best how long the agent
    /// is worth waiting for.
    pub async fn read_log(&self, agent: &AgentName, read: &ReadLog) -> Result<LogChunk, Error> {
        let mut ask = Ask::new(subject::logs_request(self.user(), agent), read)?;
        ask.who = format!("agent {agent}");
        Ok(self.ask_once(&ask.waiting(read.wait_ms.min(MAX_LOG_WAIT_MS))).await?.body)
    }

    async fn listing<T: DeserializeOwned>(
        &self,
        of: Operation,
        list: List,
    ) -> Result<Vec<T>, Error> {
        self.all_pages(subject::cluster_request(self.user(), &of), list, |it| &mut it.after).await
    }

    async fn about_cluster<T: DeserializeOwned>(
        &self,
        operation: Operation,
        body: &impl Serialize,
    ) -> Result<Reply<T>, Error> {
        self.ask(&Ask::new(subject::cluster_request(self.user(), &operation), body)?).await
    }
}
