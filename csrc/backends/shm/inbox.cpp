#include "backends/shm/inbox.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "backends/shm/segment.h"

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
struct Letter {
  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};

  Letter() {
    message.msg_iov = &content;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  Letter(const Letter&) = delete;
  Letter& operator=(const Letter&) = delete;
};

}  // namespace

Inbox::Inbox(const std::string& name) : socket_(new_socket()) {
  const sockaddr_un address = abstract_address(name);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw_errno("cannot bind a Unix socket");
  }
}

void Inbox::send(const Descriptor& file, const std::string& name) {
  sockaddr_un address = abstract_address(name);
  Letter letter;
  letter.message.msg_name = &address;
  letter.message.msg_namelen = sizeof address;
  cmsghdr* header = CMSG_FIRSTHDR(&letter.message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  const int fd = file.get();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  if (sendmsg(new_socket().get(), &letter.message, MSG_NOSIGNAL) < 0) throw_errno("cannot send the segment");
}

Descriptor Inbox::receive(uint64_t inode) const {
  for (;;) {
    Letter letter;
    if (recvmsg(socket_.get(), &letter.message, MSG_CMSG_CLOEXEC) < 0) throw_errno("did not receive the segment");
    const cmsghdr* header = CMSG_FIRSTHDR(&letter.message);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) continue;
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    Descriptor file(fd, "did not receive the segment");
    if (inode_of(file) == inode) return file;
  }
}

}  // namespace flashcomm::shm
