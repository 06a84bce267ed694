apiVersion: v2
name: example-app
description: An application whose pods publish its outbox through a native sidecar
version: 0.2.0
dependencies:
  - name: outbox-relay
    version: 0.2.0
    repository: file://../outbox-relay
