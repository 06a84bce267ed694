apiVersion: v2
name: outbox-relay
description: "Carries events from a PostgreSQL outbox to Kafka and into another database: once, and in order"
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
