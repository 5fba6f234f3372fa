// One word for the health of a replica, and of an agent.

export const replicaHealth = ({ healthy, failures }) => (!healthy ? "down" : failures ? "degraded" : "healthy");

export function agentHealth({ healthy, replicas }) {
  if (!healthy) return "down";
  return replicas.every((replica) => replicaHealth(replica) === "healthy") ? "healthy" : "degraded";
}
