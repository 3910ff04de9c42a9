#include "comm/backends/shm/fd_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "comm/backends/shm/segment.h"

namespace flashcomm::shm {
namespace {

Descriptor new_socket() {
  return {socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "cannot open a Unix socket"};
}

sockaddr_un abstract_address(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

// One byte, with room for one descriptor.
struct FdMessage {
  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};

  FdMessage() {
    message.msg_iov = &content;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  FdMessage(const FdMessage&) = delete;
  FdMessage& operator=(const FdMessage&) = delete;
};

}  // namespace

FdSocket::FdSocket(const std::string& name) : socket_(new_socket()) {
  const sockaddr_un address = abstract_address(name);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw_errno("cannot bind a Unix socket");
  }
}

void FdSocket::send(const Descriptor& file, const std::string& name) {
  sockaddr_un address = abstract_address(name);
  FdMessage packet;
  packet.message.msg_name = &address;
  packet.message.msg_namelen = sizeof address;
  cmsghdr* header = CMSG_FIRSTHDR(&packet.message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  const int fd = file.get();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  if (sendmsg(new_socket().get(), &packet.message, MSG_NOSIGNAL) < 0) throw_errno("cannot send the segment");
}

Descriptor FdSocket::receive(uint64_t inode) const {
  for (;;) {
    FdMessage packet;
    if (recvmsg(socket_.get(), &packet.message, MSG_CMSG_CLOEXEC) < 0) throw_errno("did not receive the segment");
    const cmsghdr* header = CMSG_FIRSTHDR(&packet.message);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) continue;
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    Descriptor file(fd, "did not receive the segment");
    if (inode_of(file) == inode) return file;
  }
}

}  // namespace flashcomm::shm
