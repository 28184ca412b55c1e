# A template of this project starts with both services already healthy. See docs/guides/docker.md.
services:
  cache:
    image: redis:7-alpine
    ports: ["6379:6379"]
    healthcheck: {test: redis-cli ping, interval: 2s}
  web:
    image: nginx:alpine
    ports: ["8080:80"]
    healthcheck: {test: wget -qO- 127.0.0.1, interval: 2s}
    depends_on:
      cache: {condition: service_healthy}
