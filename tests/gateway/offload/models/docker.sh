# Docker 28, with one network and a container whose port 5201 is published as 8080.
iptables-nft-restore <<END
*raw
-A PREROUTING -d $container ! -i $bridge -j DROP
COMMIT
*nat
:DOCKER -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
-A POSTROUTING -s $subnet ! -o $bridge -j MASQUERADE
-A DOCKER -i $bridge -j RETURN
-A DOCKER ! -i $bridge -p tcp --dport 8080 -j DNAT --to-destination $container:5201
COMMIT
*filter
:FORWARD DROP
:DOCKER -
:DOCKER-BRIDGE -
:DOCKER-CT -
:DOCKER-FORWARD -
:DOCKER-ISOLATION-STAGE-1 -
:DOCKER-ISOLATION-STAGE-2 -
:DOCKER-USER -
-A FORWARD -j DOCKER-USER
-A FORWARD -j DOCKER-FORWARD
-A DOCKER -d $container ! -i $bridge -o $bridge -p tcp --dport 5201 -j ACCEPT
-A DOCKER ! -i $bridge -o $bridge -j DROP
-A DOCKER-BRIDGE -o $bridge -j DOCKER
-A DOCKER-CT -o $bridge -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A DOCKER-FORWARD -j DOCKER-CT
-A DOCKER-FORWARD -j DOCKER-ISOLATION-STAGE-1
-A DOCKER-FORWARD -j DOCKER-BRIDGE
-A DOCKER-FORWARD -i $bridge -j ACCEPT
-A DOCKER-ISOLATION-STAGE-1 -i $bridge ! -o $bridge -j DOCKER-ISOLATION-STAGE-2
-A DOCKER-ISOLATION-STAGE-2 -o $bridge -j DROP
COMMIT
END
