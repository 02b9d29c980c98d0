use actix::{Actor, Context, Handler, Message, Recipient};
use async_nats::HeaderMap;
use bus_schema::internal::*;
use bus_schema::v1::{Code, Problem};
use bus_schema::{AgentName, subject};
use futures_util::StreamExt;
use tender_runtime::{Inbound, Query, Request, Service};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{soon, with_nats};

/// Hands its mail to the test.
struct Mailbox<M>(UnboundedSender<M>);

impl<M: 'static> Actor for Mailbox<M> {
    type Context = Context<Self>;
}

impl<M: Message<Result = ()> + 'static> Handler<M> for Mailbox<M> {
    type Result = ();

    fn handle(&mut self, message: M, _: &mut Context<Self>) {
        assert!(self.0.send(message).is_ok());
    }
}

fn mailbox<M: Message<Result = ()> + Send + 'static>() -> (Recipient<M>, UnboundedReceiver<M>) {
    let (sender, mail) = unbounded_channel();
    (Mailbox(sender).start().recipient(), mail)
}

fn agent() -> AgentName {
    "gpu-1".parse().unwrap()
}

fn heartbeat(seq: u64) -> ToShard {
    let (incarnation, clock, news) = (Time(1), Time(2), AgentNews::Heartbeat(vec![]));
    ToShard::Agent(AgentReport {
        agent: agent(),
        identity: 1,
        incarnation,
        seq,
        clock,
        news,
        gpu_use: Vec::new(),
        frameworks: None,
        proxies: Default::default(),
    })
}

#[test]
fn posts_arrive_in_order_past_messages_that_cannot_be_read() {
    with_nats(async |nats| {
        let (bus, mut service) = (nats.context().await.bus, Service::new());
        let (to, mut mail) = mailbox::<Inbound<ToShard>>();
        service.pump(&bus, shard_subjects(ShardId(1)), to).await.unwrap();
        for seq in 0..2000 {
            bus.post(Post::Shard(ShardId(1), heartbeat(seq)));
            if seq % 100 == 0 {
                bus.publish("tender.internal.shard.1.server".into(), &"nonsense");
            }
        }
        for seq in 0..2000 {
            assert_eq!(soon(mail.recv()).await.unwrap().message, heartbeat(seq));
        }
        drop(service);
        assert!(soon(mail.recv()).await.is_none(), "the actor stops with its service");
    });
}

#[test]
fn bincode_goes_only_to_a_peer_that_was_last_heard_with_our_schema() {
    with_nats(async |nats| {
        let (bus, mut service) = (nats.context().await.bus, Service::new());
        let (to, mut mail) = mailbox::<Inbound<ToShard>>();
        service.pump(&bus, shard_subjects(ShardId(0)), to).await.unwrap();
        let mut wire = bus.client().subscribe(agent_subject(&agent())).await.unwrap();
        let mut is_sent_json = async || {
            bus.post(Post::Agent(
                agent(),
                ToAgent::Ack { launches: vec![], proxies: Default::default() },
            ));
            soon(wire.next()).await.unwrap().payload.starts_with(b"{")
        };
        assert!(is_sent_json().await);
        let report = Post::Shard(ShardId(0), heartbeat(1));
        bus.post(report.clone());
        soon(mail.recv()).await;
        assert!(!is_sent_json().await);

        let mut headers = HeaderMap::new();
        headers.insert("Tender-Schema", "json/another-release");
        let body = serde_json::to_vec(&heartbeat(2)).unwrap();
        bus.client().publish_with_headers(report.subject(), headers, body.into()).await.unwrap();
        soon(mail.recv()).await;
        assert!(is_sent_json().await);
    });
}

#[test]
fn a_refusal_has_its_headers_and_goes_only_to_the_callers_inbox() {
    with_nats(async |nats| {
        let (bus, mut service) = (nats.context().await.bus, Service::new());
        let (to, mut mail) = mailbox::<Request>();
        service.pump_requests(&bus, subject::CALLS, to).await.unwrap();
        let mut replies = bus.client().subscribe("*.reply").await.unwrap();
        for inbox in ["_INBOX_bob.reply", "elsewhere.reply", "_INBOX_ada.reply"] {
            let call = "tender.v1.call.ada.sweep.kill";
            bus.client().publish_with_reply(call, inbox, "".into()).await.unwrap();
            let request = soon(mail.recv()).await.unwrap();
            bus.refuse(&request.reply, Problem::new(Code::NotFound, "two\r\nlines"));
        }
        let reply = soon(replies.next()).await.unwrap();
        assert_eq!(reply.subject.as_str(), "_INBOX_ada.reply");
        let headers = reply.headers.unwrap();
        assert_eq!(headers.get(subject::ERROR_HEADER).unwrap().as_str(), "two  lines");
        assert_eq!(headers.get(subject::ERROR_CODE_HEADER).unwrap().as_str(), "404");
        assert_eq!(reply.payload, r#"{"error":{"code":"not_found","message":"two\r\nlines"}}"#);
    });
}

#[test]
fn a_shard_answers_queries_and_a_missing_one_is_an_error() {
    with_nats(async |nats| {
        let (bus, mut service) = (nats.context().await.bus, Service::new());
        let (to, mut mail) = mailbox::<Query>();
        service.pump_queries(&bus, ShardId(0), to).await.unwrap();
        // The first goes as JSON, and the second as bincode.
        for _ in 0..2 {
            let answer =
                async { bus.answer(mail.recv().await.unwrap().reply, &ShardAnswer::Adopted) };
            let (answer, ()) = tokio::join!(bus.query(ShardId(0), &ShardQuery::RoleUsage), answer);
            assert_eq!(answer, Ok(ShardAnswer::Adopted));
        }
        let error = bus.query(ShardId(1), &ShardQuery::RoleUsage).await.unwrap_err();
        assert!(error.to_string().contains("shard 1"));
    });
}

#[test]
fn a_lone_nats_that_is_slow_to_greet_is_waited_for() {
    with_nats(async |nats| {
        nats.context().await;
        let behind = nats.url().unwrap().replace("nats://", "");
        let door = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = door.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            let (mut client, _) = door.accept().await.unwrap();
            // As on a machine that is starved.
            tokio::time::sleep(std::time::Duration::from_secs(3)).await;
            let mut server = tokio::net::TcpStream::connect(behind).await.unwrap();
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
        let bus = tender_runtime::Bus::connect(async_nats::ConnectOptions::new(), address).await;
        assert!(bus.unwrap().is_connected());
    });
}
