# A server and three sites on one machine. docs/deployment.md says what $STUDY must hold.
name: sealfed

x-party: &party
  user: ${OWNER:?Set OWNER to the uid:gid that owns the keys}
  restart: on-failure:5
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *party
  build: { context: .., dockerfile: deploy/Dockerfile, target: site }
  command: [join, kit, --identity, identity, --data, data.csv, --out, run]

services:
  server:
    <<: *party
    build: { context: .., dockerfile: deploy/Dockerfile, target: server }
    command: [serve, kit, --identity, identity, --out, run, --listen, "0.0.0.0:9443"]
    volumes:
      - ${STUDY:?Set STUDY to the folder with the kits}/kits/server:/study/kit:ro
      - ${STUDY}/ids/server:/study/identity:ro
      - ${STUDY}/runs/server:/study/run

  north:
    <<: *site
    volumes:
      - ${STUDY}/kits/north:/study/kit:ro
      - ${STUDY}/ids/north:/study/identity
      - ${STUDY}/north.csv:/study/data.csv:ro
      - ${STUDY}/runs/north:/study/run

  south:
    <<: *site
    volumes:
      - ${STUDY}/kits/south:/study/kit:ro
      - ${STUDY}/ids/south:/study/identity
      - ${STUDY}/south.csv:/study/data.csv:ro
      - ${STUDY}/runs/south:/study/run

  west:
    <<: *site
    volumes:
      - ${STUDY}/kits/west:/study/kit:ro
      - ${STUDY}/ids/west:/study/identity
      - ${STUDY}/west.csv:/study/data.csv:ro
      - ${STUDY}/runs/west:/study/run
